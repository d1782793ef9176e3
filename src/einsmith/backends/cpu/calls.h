/* Runs a list of kernels, for Python's launch.c and for a model's export. */

typedef union { int64_t integer; double real; void *address; } es_word;
typedef int (*es_entry)(const es_word *, int);

/* Plans, one after the other, and the arguments of each in turn. A plan is: threads, argument count,
   each argument's kind, kernel count, and for each kernel its entry, its parameter count and a pair
   for each: an argument or -1, and a constant to add. The last parameter is its `es_shared` or 0.
   A zero follows the last plan. The first argument is idle, and the first plan's kind for it is 0
   or the address of `es_in_pool`. */
typedef struct { const int64_t *plans; const es_word *given, *end; } es_calls;

/* How a team of threads runs a kernel: see board.h. */
typedef struct {
  int64_t (*count)(const es_word *);
  void (*run)(const es_word *, int64_t first, int64_t stop, char *workspace);
  int (*together)(es_calls, int threads);
  int64_t workspace, cleared;
} es_shared;

typedef int (*es_visitor)(es_entry, const es_word *, const es_shared *, void *state);

/* Visits the kernels in order, until a visit gives other than 0. */
static int es_each_call(es_calls calls, es_visitor visit, void *state) {
  const int64_t *plan = calls.plans;
  for (const es_word *given = calls.given; given < calls.end;) {
    int64_t count = plan[1];
    plan += 2 + count;
    for (int64_t kernels = *plan++; kernels; kernels--) {
      es_entry entry = (es_entry)*plan++;
      int64_t size = *plan++;
      es_word words[size];
      for (int64_t i = 0; i < size; i++, plan += 2)
        words[i].integer = (plan[0] < 0 ? 0 : given[plan[0]].integer) + plan[1];
      if (visit(entry, words, words[size - 1].address, state)) return 1;
    }
    given += count;
  }
  return 0;
}

typedef struct { const es_shared *last; int64_t count; } es_survey;

static int es_look(es_entry entry, const es_word *words, const es_shared *shared, void *state) {
  es_survey *survey = state;
  (void)entry;
  if (!shared || !shared->count(words)) return 0;
  survey->last = shared, survey->count++;
  return 0;
}

static int es_alone(es_entry entry, const es_word *words, const es_shared *shared, void *threads) {
  (void)shared;
  return entry(words, *(int *)threads);
}

/* Gives other than 0 where memory ran out. */
static inline int es_run_calls(es_calls calls, int threads, int64_t kernels) {
  int (*in_pool)(es_calls, int) = (int (*)(es_calls, int))calls.plans[2];
  es_survey survey = {0};
  if (threads > 1 && (kernels > 1 || in_pool)) es_each_call(calls, es_look, &survey);
  int failed = survey.count && in_pool ? in_pool(calls, threads) : -1;
  if (failed >= 0) return failed;
  return survey.count > 1 ? survey.last->together(calls, threads)
                          : es_each_call(calls, es_alone, &threads);
}
