/* $mark Runs the op on Antares's fixed data, and prints its digests. */

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "op.h"

typedef enum { UINT8, INT32, INT64, FLOAT16, BFLOAT16, FLOAT32, FLOAT64 } reading;

static op_handle *op;

static void check(es_status status) {
  if (status == ES_OK) return;
  fprintf(stderr, "error %d: %s\n", status, op_last_error());
  exit(1);
}

static unsigned char *on_host(size_t bytes) {
  unsigned char *host = malloc(bytes + 1);
  if (!host) perror("malloc"), exit(1);
  return host;
}

/* Device memory that repeats `pattern`, with ones after the last whole `unit` of bytes. */
static void *filled(size_t bytes, size_t unit, size_t period, const char *pattern) {
  unsigned char *host = on_host(bytes);
  for (size_t at = 0; at < bytes; at++) host[at] = at < bytes - bytes % unit ? pattern[at % period] : 1;
  void *device;
  check(op_allocate(op, bytes, &device));
  check(op_upload(op, device, host, bytes));
  free(host);
  return device;
}

static double widen(uint16_t bits, int fraction, int bias) {
  int exponent = (bits & 0x7fff) >> fraction, one = 1 << fraction, rest = bits % one;
  double size = exponent ? ldexp(one + rest, exponent - 1) : rest;
  size = exponent > 2 * bias ? (rest ? NAN : INFINITY) : ldexp(size, 1 - bias - fraction);
  return bits >> 15 ? -size : size;
}

static double digest(const void *device, size_t bytes, reading kind) {
  static const size_t widths[] = {1, 4, 8, 2, 2, 4, 8};
  void *host = on_host(bytes);
  check(op_download(op, host, device, bytes));
  double total = 0;
  for (uint64_t x = 0; x < bytes / widths[kind]; x++) {
    uint64_t weight = (x + 1) % 83;
    switch (kind) {
      case UINT8: total += weight * ((uint8_t *)host)[x]; break;
      case INT32: total += weight * ((int32_t *)host)[x]; break;
      case INT64: total += weight * ((int64_t *)host)[x]; break;
      case FLOAT16: total += weight * widen(((uint16_t *)host)[x], 10, 15); break;
      case BFLOAT16: total += weight * widen(((uint16_t *)host)[x], 7, 127); break;
      case FLOAT32: total += weight * (double)((float *)host)[x]; break;
      case FLOAT64: total += weight * ((double *)host)[x]; break;
    }
  }
  free(host);
  return total;
}

static double seconds_for(long runs, const op_arguments *arguments) {
  struct timespec start, end;
  clock_gettime(CLOCK_MONOTONIC, &start);
  while (runs--) check(op_run(op, arguments, NULL, NULL));
  check(op_wait(op, NULL));
  clock_gettime(CLOCK_MONOTONIC, &end);
  return (end.tv_sec - start.tv_sec) + (end.tv_nsec - start.tv_nsec) * 1e-9;
}

int main(void) {
  op_arguments arguments = {0};
  check(op_create(&op, $setting));
  $fills
  check(op_prepare(&arguments, NULL));
  long runs = 1 + (long)fmin(1000, 0.2 / seconds_for(1, &arguments));

  printf("[EvalAgent] Results = {");
  $digests
  printf("\"TPR\": %g}\n", seconds_for(runs, &arguments) / runs);
  op_destroy(op);
  return 0;
}
