/* Lists a call's kernels as one plan of calls.h, so that threads stay together between them. */

#include "calls.h"

#ifdef ES_POOL
int es_in_pool(es_calls, int);
#else
#define es_in_pool 0
#endif

/* The plan starts with the threads, one idle argument and its kind, and the count of kernels. */
enum { ES_KERNEL_COUNT = 3, ES_QUEUE_START = 4, ES_LONG_QUEUE = 1 << 17 };

static inline es_status es_flush(es_device *device) {
  if (!device->queued) return ES_OK;
  const es_word idle = {0};
  device->queued = 0;
  int failed = es_run_calls((es_calls){device->queue, &idle, &idle + 1}, device->threads,
                            device->queue[ES_KERNEL_COUNT]);
  ES_REQUIRE(!failed, ES_ERROR_MEMORY, "out of memory");
  return ES_OK;
}

__attribute__((noinline, unused))
static es_status es_enqueue(es_device *device, es_entry entry, const es_word *words, int count) {
  if (device->queued > ES_LONG_QUEUE) ES_TRY(es_flush(device));
  int64_t at = es_max(device->queued, ES_QUEUE_START), end = at + 2 + 2 * count;
  if (end > device->room) {
    int64_t *longer = realloc(device->queue, 2 * end * sizeof *longer);
    if (!longer) return device->queued = 0, es_fail(ES_ERROR_MEMORY, "out of memory");
    device->queue = longer, device->room = 2 * end;
  }
  int64_t *queue = device->queue;
  if (!device->queued)
    memcpy(queue, (int64_t[]){device->threads, 1, (intptr_t)es_in_pool, 0}, 4 * sizeof *queue);
  queue[ES_KERNEL_COUNT]++;
  queue[at++] = (intptr_t)entry;
  queue[at++] = count;
  for (int i = 0; i < count; i++) queue[at++] = -1, queue[at++] = words[i].integer;
  device->queued = end;
  return ES_OK;
}
