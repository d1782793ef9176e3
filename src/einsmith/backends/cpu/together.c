/* One team of threads runs a list of kernels, in one parallel region. Each thread starts on its own
   run of a kernel's blocks, which keeps it near what it wrote in the kernel before, and then takes
   what others have left. A kernel ends when its blocks have, so nobody waits for a thread that has
   none. `ES_ARGUMENTS(words)` spells the arguments of this library's kernel. */

#ifdef _WIN32
int SwitchToThread(void);
#define es_give_way SwitchToThread
#else
int sched_yield(void);
#define es_give_way sched_yield
#endif
#ifdef __x86_64__
#define es_pause __builtin_ia32_pause
#else
#define es_pause() __asm__ volatile("yield")
#endif
int omp_get_thread_num(void);

/* In pauses: before a thread takes others' blocks, and before it lets other processes run. */
enum { ES_PATIENCE = 48, ES_LONG_WAIT = 4000 };

/* Counts over all the kernels so far, so nothing is ever reset. Each has its lines to itself. */
typedef struct { int64_t value, room[15]; } es_counter;

typedef struct {
  es_calls calls;
  int threads, seats, failed;
  int64_t workspace;
  es_counter *done, *taken; /* blocks that have ended; for each seat, the first that is free */
} es_team;

typedef struct { es_team *team; int seat; int64_t before; char *workspace; } es_teammate;

/* Runs what is left of the blocks that belong to `seat`. */
static void es_take(es_teammate *me, const es_word *words, const es_shared *shared, int64_t blocks,
                    int seat) {
  es_team *team = me->team;
  int64_t *taken = &team->taken[seat].value, seen = __atomic_load_n(taken, __ATOMIC_RELAXED);
  int64_t start = me->before + blocks * seat / team->threads, ran = 0;
  int64_t stop = me->before + blocks * (seat + 1) / team->threads;
  int64_t chunk = blocks / (team->threads * 32) + 1;
  for (;;) {
    int64_t first = seen > start ? seen : start, last = first + chunk < stop ? first + chunk : stop;
    if (first >= stop) break;
    if (!__atomic_compare_exchange_n(taken, &seen, last, 1, __ATOMIC_RELAXED, __ATOMIC_RELAXED))
      continue;
    if (!ran) __builtin_memset(me->workspace, 0, shared->cleared);
    shared->run(words, first - me->before, last - me->before, me->workspace);
    ran += last - first, seen = last;
  }
  if (ran) __atomic_fetch_add(&team->done->value, ran, __ATOMIC_RELEASE);
}

static int es_join_in(es_entry entry, const es_word *words, const es_shared *shared, void *state) {
  es_teammate *me = state;
  es_team *team = me->team;
  int64_t blocks = shared ? shared->count(words) : 0, end = me->before + (blocks ? blocks : 1);
  if (blocks) {
    es_take(me, words, shared, blocks, me->seat);
  } else if (!me->seat) {
    if (entry(words, 1)) __atomic_store_n(&team->failed, 1, __ATOMIC_RELAXED);
    __atomic_fetch_add(&team->done->value, 1, __ATOMIC_RELEASE);
  }
  for (int64_t turn = 0; __atomic_load_n(&team->done->value, __ATOMIC_ACQUIRE) < end; turn++) {
    int64_t other = turn - ES_PATIENCE;
    if (blocks && 0 < other && other < team->threads)
      es_take(me, words, shared, blocks, (int)((me->seat + other) % team->threads));
    else if (turn < ES_LONG_WAIT) es_pause();
    else if (__atomic_load_n(&team->failed, __ATOMIC_RELAXED)) break;
    else es_give_way();
  }
  me->before = end;
  return __atomic_load_n(&team->failed, __ATOMIC_RELAXED);
}

static void es_play(es_team *team) {
#ifdef __clang__ /* team.h numbers no threads */
  int seat = __atomic_fetch_add(&team->seats, 1, __ATOMIC_RELAXED);
#else
  int seat = omp_get_thread_num();
#endif
  char *memory = __builtin_malloc(team->workspace + 64);
  es_teammate me = {team, seat, 0, (char *)(((uintptr_t)memory + 63) & -64)};
  if (memory) es_each_call(team->calls, es_join_in, &me);
  else __atomic_store_n(&team->failed, 1, __ATOMIC_RELAXED);
  __builtin_free(memory);
}

static int es_together(es_calls calls, int threads, int64_t workspace) {
  es_counter *counters = __builtin_calloc(threads + 2, sizeof *counters);
  if (!counters) return 1;
  es_team team = {calls, threads, 0, 0, workspace, counters + 1, counters + 2};
#pragma omp parallel num_threads(threads)
  es_play(&team);
  __builtin_free(counters);
  return team.failed;
}

static int64_t es_count_blocks(const es_word *words) { return es_shared_blocks(ES_ARGUMENTS(words)); }

static void es_run_blocks(const es_word *words, int64_t first, int64_t stop, char *workspace) {
  for (; first < stop; first++) es_block(first, ES_ARGUMENTS(words), workspace);
}

const es_shared es_sharing = {
  es_count_blocks, es_run_blocks, es_together, es_workspace_bytes, es_cleared_bytes};
