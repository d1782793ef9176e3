#include <stdint.h>

int gather(const float *x, const int64_t *ids, float *y, int64_t n, float alpha, int32_t *fault,
           int threads) {
  for (int64_t i = 0; i < n; i++) {
    if (ids[i] < 0 || ids[i] >= 5) *fault = 1;
    else y[i] = x[ids[i]] * alpha;
  }
  return 0;
}
