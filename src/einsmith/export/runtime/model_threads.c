/* The threads that run a model's kernels. */

#include "threads.c"
#include "calls.h"
#include "board.h"
#include "pool.c"
