/* Arithmetic on sizes, as Python does it. */

#include <stdint.h>

#define ES_HUGE ((int64_t)1 << 58)

static inline int64_t es_min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t es_max(int64_t a, int64_t b) { return a > b ? a : b; }

/* Saturates, so that absurd sizes fail a check and do not wrap. */
static inline int64_t es_mul(int64_t a, int64_t b) {
  int64_t product;
  if (__builtin_mul_overflow(a, b, &product)) return (a < 0) == (b < 0) ? ES_HUGE : -ES_HUGE;
  return es_max(es_min(product, ES_HUGE), -ES_HUGE);
}

static inline int64_t es_pow(int64_t base, int64_t exponent) {
  int64_t power = exponent >= 0 || base == 1 || base == -1;
  if (exponent < 0 || exponent > 64) exponent = 64 + (exponent & 1);
  while (exponent-- > 0) power = es_mul(power, base);
  return power;
}

static inline int64_t es_shl(int64_t a, int64_t count) { return es_mul(a, es_pow(2, count)); }
static inline int64_t es_shr(int64_t a, int64_t count) {
  return a >> (count < 0 || count > 63 ? 63 : count);
}

static inline int64_t es_floordiv(int64_t a, int64_t b) {
  return b ? a / b - (a % b && (a < 0) != (b < 0)) : 0;
}

static inline int64_t es_mod(int64_t a, int64_t b) { return b ? a - es_floordiv(a, b) * b : 0; }
