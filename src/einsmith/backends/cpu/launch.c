/* A CPython fast-call function that runs a list of kernels. It reaches the interpreter through
   pointers, so it builds without Python's headers and the library loads in any process. */

struct {
  char *(*bytes)(void *);
  long long (*integer)(void *);
  double (*real)(void *);
  int (*truth)(void *);
  void *(*failed)(void);
  void *(*no_memory)(void);
  int (*bad_argument)(void);
  void *(*release)(void);
  void (*acquire)(void *);
  void *(*build)(const char *, ...);
} es_python;

static void *es_launch(void *self, void *const *objects, intptr_t count) {
  const int64_t *plans = (const int64_t *)es_python.bytes(self), *plan = plans;
  int threads = (int)*plans;
  int64_t all_kernels = 0;
  es_word given[count + 1];
  for (intptr_t i = 0; plan == plans || i < count;) {
    if (!plan[0] || i + plan[1] > count) return es_python.bad_argument(), (void *)0;
    intptr_t stop = i + plan[1];
    for (plan += 2; i < stop; i++) {
      int64_t kind = *plan++;
      if (kind == 'i') given[i].integer = es_python.integer(objects[i]);
      if (kind == 'f') given[i].real = es_python.real(objects[i]);
      if (kind == 'b') given[i].integer = es_python.truth(objects[i]);
    }
    for (int64_t kernels = *plan++; kernels; kernels--, all_kernels++) plan += 2 + 2 * plan[1];
  }
  if (es_python.failed()) return 0;
  void *state = es_python.release();
  int failed = es_run_calls((es_calls){plans, given, given + count}, threads, all_kernels);
  es_python.acquire(state);
  return failed ? es_python.no_memory() : es_python.build("");
}

struct { const char *name; void *function; int flags; const char *doc; } es_plans_method = {
  "launch", (void *)es_launch, 0x80 /* METH_FASTCALL */, 0};
