/* A team of threads.c's helpers, for a whole model: see board.h. OpenMP's region waits at both ends
   for every thread, and spins meanwhile, which costs milliseconds when one has lost its core. */

static es_seat es_seats[ES_MOST_HELPERS + 1] __attribute__((aligned(128)));
static es_board es_lasting_board __attribute__((aligned(128)));

static void es_run_errand(int helper) { es_take_part_in(&es_lasting_board, helper); }

static void es_announce(void) { es_send(es_run_errand); }

/* Gives -1, and runs nothing, while another call has the pool. */
int es_in_pool(es_calls calls, int threads) {
  if (!es_hold_pool()) return -1;
  es_board *board = &es_lasting_board;
  threads = es_hire(threads - 1) + 1;
  if (!board->seats) board->seats = es_seats, board->announce = es_announce;
  es_write(board->done, board->end); /* a fork may have cut a kernel short */
  es_write(board->threads, threads);
  es_write(board->failed, 0);
  int failed = es_each_call(calls, es_lead, board);
  es_pool.holder = 0;
  return failed;
}

/* As `es_dismiss`, and it frees the threads' workspaces. */
void es_close_pool(void) {
  if (!es_hold_pool()) return;
  es_end_helpers();
  for (es_seat *seat = es_seats; seat <= es_seats + ES_MOST_HELPERS; seat++)
    if (seat->memory) __builtin_free(seat->memory), seat->memory = 0, seat->room = 0;
  es_pool.holder = 0;
}
