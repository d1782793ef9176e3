/* A CPython fast-call function that runs a list of kernels. It reaches the interpreter through
   pointers, so it builds without Python's headers and the library loads in any process. */

typedef union { int64_t integer; double real; void *address; } es_word;
typedef int (*es_entry)(const es_word *, int);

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

/* The plan is: threads, argument count, each argument's kind, kernel count, and for each kernel
   its entry, its parameter count and a pair for each: an argument or -1, and a constant to add. */
static void *es_launch(void *self, void *const *objects, intptr_t count) {
  const int64_t *plan = (const int64_t *)es_python.bytes(self);
  int threads = (int)*plan++, failed = 0;
  if (count != *plan++) return es_python.bad_argument(), (void *)0;
  es_word given[count];
  for (intptr_t i = 0; i < count; i++) {
    int64_t kind = *plan++;
    if (kind == 'i') given[i].integer = es_python.integer(objects[i]);
    if (kind == 'f') given[i].real = es_python.real(objects[i]);
    if (kind == 'b') given[i].integer = es_python.truth(objects[i]);
  }
  if (es_python.failed()) return 0;
  void *state = es_python.release();
  for (int64_t kernels = *plan++; kernels && !failed; kernels--) {
    es_entry entry = (es_entry)*plan++;
    int64_t size = *plan++;
    es_word words[size + 1];
    for (int64_t i = 0; i < size; i++, plan += 2)
      words[i].integer = (plan[0] < 0 ? 0 : given[plan[0]].integer) + plan[1];
    failed = entry(words, threads);
  }
  es_python.acquire(state);
  return failed ? es_python.no_memory() : es_python.build("");
}

struct { const char *name; void *function; int flags; const char *doc; } es_method = {
  "launch", (void *)es_launch, 0x80 /* METH_FASTCALL */, 0};
