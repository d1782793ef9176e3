/* A kernel as a team takes it, and a team of OpenMP's threads in one parallel region: see board.h.
   `ES_ARGUMENTS(words)` spells the arguments of this library's kernel. */

int omp_get_thread_num(void);

typedef struct { es_board board; es_calls calls; int arrivals, failed, is_over; } es_team;

static void es_play(es_team *team) {
#ifdef __clang__ /* team.h numbers no threads */
  int seat = __atomic_fetch_add(&team->arrivals, 1, __ATOMIC_RELAXED);
#else
  int seat = omp_get_thread_num();
#endif
  if (!seat) {
    team->failed = es_each_call(team->calls, es_lead, &team->board);
    es_write(team->is_over, 1);
  }
  for (int64_t seen = 0, turn = 0; !es_read(team->is_over); turn++) {
    if (es_read(team->board.end) == seen) es_wait_a_turn(turn);
    else seen = es_take_part_in(&team->board, seat), turn = 0;
  }
  __builtin_free(team->board.seats[seat].memory);
}

static int es_together(es_calls calls, int threads) {
  es_seat *seats = __builtin_calloc(threads + 1, sizeof *seats);
  if (!seats) return 1;
  es_team team = {{.threads = threads, .seats = seats + 1}, calls};
#pragma omp parallel num_threads(threads)
  es_play(&team);
  __builtin_free(seats);
  return team.failed;
}

static int64_t es_count_blocks(const es_word *words) { return es_shared_blocks(ES_ARGUMENTS(words)); }

static void es_run_blocks(const es_word *words, int64_t first, int64_t stop, char *workspace) {
  for (; first < stop; first++) es_block(first, ES_ARGUMENTS(words), workspace);
}

const es_shared es_sharing = {
  es_count_blocks, es_run_blocks, es_together, es_workspace_bytes, es_cleared_bytes};
