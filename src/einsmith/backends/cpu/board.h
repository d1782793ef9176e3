/* How a team of threads runs a list of kernels. The leader posts each kernel on a board, and waits
   until its blocks have ended. Each thread starts on its own run of those, which keeps it near what
   it wrote in the kernel before, and then takes what others have left. So nobody waits for a thread
   that holds no block, as one that has lost its core mostly does. */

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
#define es_read(place) __atomic_load_n(&(place), __ATOMIC_ACQUIRE)
#define es_write(place, value) __atomic_store_n(&(place), value, __ATOMIC_RELEASE)

/* In pauses: before a thread takes others' blocks, and before it lets other threads run. */
enum { ES_PATIENCE = 48, ES_LONG_WAIT = 1000 };

/* Blocks are counted over all the kernels so far, so nothing is ever reset. What different threads
   write lies in different cache lines. */
typedef struct { int64_t taken, room; char *memory; int64_t unused[13]; } es_seat;

typedef struct {
  int64_t before, end, threads; /* the kernel's blocks are those between the first two */
  const es_word *words;
  const es_shared *shared;
  es_seat *seats;
  void (*announce)(void);
  int64_t failed, unused[8], done, more_unused[15];
} es_board;

typedef struct { int64_t before, end, threads; } es_posting;

static inline void es_wait_a_turn(int64_t turn) {
  if (turn < ES_LONG_WAIT) es_pause();
  else es_give_way();
}

static char *es_workspace_of(es_seat *own, const es_shared *shared) {
  if (own->room <= shared->workspace) {
    __builtin_free(own->memory);
    own->memory = __builtin_malloc(shared->workspace + 64);
    own->room = own->memory ? shared->workspace + 1 : 0;
  }
  char *workspace = (char *)(((uintptr_t)own->memory + 63) & -64);
  return workspace ? __builtin_memset(workspace, 0, shared->cleared) : 0;
}

/* Runs what is left of the blocks that belong to `owner`. The kernel on the board can be another
   one by now, but not once a block has been taken. */
static void es_take(es_board *board, es_posting kernel, int seat, int64_t owner) {
  int64_t *taken = &board->seats[owner].taken, seen = es_read(*taken), ran = 0;
  int64_t blocks = kernel.end - kernel.before, chunk = blocks / (kernel.threads * 32) + 1;
  int64_t start = kernel.before + blocks * owner / kernel.threads;
  int64_t stop = kernel.before + blocks * (owner + 1) / kernel.threads;
  char *workspace = 0;
  for (;;) {
    int64_t first = seen > start ? seen : start, last = first + chunk < stop ? first + chunk : stop;
    if (first >= stop) break;
    if (!__atomic_compare_exchange_n(taken, &seen, last, 1, __ATOMIC_RELAXED, __ATOMIC_RELAXED))
      continue;
    if (!ran) workspace = es_workspace_of(&board->seats[seat], board->shared);
    if (!workspace) es_write(board->failed, 1);
    else board->shared->run(board->words, first - kernel.before, last - kernel.before, workspace);
    ran += last - first, seen = last;
  }
  if (ran) __atomic_fetch_add(&board->done, ran, __ATOMIC_RELEASE);
}

/* Does a share of the kernel on the board, and gives the `end` that it found there. */
static int64_t es_take_part_in(es_board *board, int seat) {
  es_posting kernel;
  kernel.end = es_read(board->end);
  kernel.before = es_read(board->before);
  kernel.threads = es_read(board->threads);
  /* The three belong together unless that kernel has ended. */
  for (int64_t turn = 0; seat < kernel.threads && es_read(board->done) < kernel.end; turn++) {
    int64_t other = turn ? turn - ES_PATIENCE : 0;
    if (other >= kernel.threads) break;
    if (!turn || other > 0) es_take(board, kernel, seat, (seat + other) % kernel.threads);
    else es_pause();
  }
  return kernel.end;
}

static int es_lead(es_entry entry, const es_word *words, const es_shared *shared, void *state) {
  es_board *board = state;
  int64_t blocks = shared ? shared->count(words) : 0;
  if (!blocks) return entry(words, 1);
  board->words = words, board->shared = shared;
  es_write(board->before, board->end);
  es_write(board->end, board->end + blocks);
  if (board->announce) board->announce();
  int64_t end = es_take_part_in(board, 0);
  for (int64_t turn = 0; es_read(board->done) < end; turn++) es_wait_a_turn(turn);
  return (int)es_read(board->failed);
}
