/* Greedy generation with the library that export.py writes, on whichever device that is for.
 *
 *     ./generate WEIGHTS COUNT END TOKEN...
 *
 * It prints the tokens that follow the given ones, until it has printed COUNT of them or END.
 */

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "lm.h"

static void check(es_status status) {
  if (status == ES_OK) return;
  fprintf(stderr, "error %d: %s\n", status, lm_last_error());
  exit(1);
}

static int64_t number(const char *text) {
  char *rest;
  int64_t value = strtoll(text, &rest, 10);
  if (*rest || rest == text) fprintf(stderr, "%s is not a number\n", text), exit(2);
  return value;
}

static double seconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec + now.tv_nsec * 1e-9;
}

/* The handle's cache holds all of the tokens that came before these. */
static int64_t step(lm_handle *lm, lm_arguments *arguments, const int64_t *tokens, int64_t count) {
  int64_t next;
  arguments->tokens.shape[0] = count;
  check(lm_upload(lm, (void *)arguments->tokens.data, tokens, count * sizeof *tokens));
  check(lm_run(lm, arguments, NULL, NULL));
  check(lm_wait(lm, NULL));
  check(lm_download(lm, &next, arguments->next.data, sizeof next));
  return next;
}

int main(int count, char **words) {
  if (count < 5) return fprintf(stderr, "usage: %s WEIGHTS COUNT END TOKEN...\n", words[0]), 2;
  int64_t most = number(words[2]), end = number(words[3]), length = count - 4, prompt[length];
  for (int i = 0; i < length; i++) prompt[i] = number(words[4 + i]);

  lm_handle *lm;
  void *tokens, *next;
  check(lm_open(&lm, 0, words[1]));
  check(lm_allocate(lm, sizeof prompt, &tokens));
  check(lm_allocate(lm, sizeof *prompt, &next));
  lm_arguments arguments = {.tokens.data = tokens, .next.data = next};

  double began = seconds();
  int64_t token = step(lm, &arguments, prompt, length), steps = 0;
  double prompted = seconds();
  for (; steps < most; steps++) {
    printf("%" PRId64 "\n", token);
    if (token == end || steps + 1 == most) break;
    token = step(lm, &arguments, &token, 1);
  }
  fprintf(stderr, "%.1f ms for the prompt, and %.2f ms for each further token\n",
          1e3 * (prompted - began), steps ? 1e3 * (seconds() - prompted) / steps : 0);

  lm_release(lm, tokens);
  lm_release(lm, next);
  lm_destroy(lm);
  return 0;
}
