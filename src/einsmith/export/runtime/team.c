/* A kernel, as calls.h takes it. */

#include "$kernel.c"
#include "../runtime/calls.h"

$entry
#if $shares && defined _OPENMP
#define es_sharing ${symbol}_sharing
$teams
const es_shared *const ${symbol}_shared = &es_sharing;
#else
const es_shared *const ${symbol}_shared = 0;
#endif
