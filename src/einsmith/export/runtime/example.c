/* Runs $name on made-up data, and prints the start of each result.
 *
 *     $usage
 */

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "$name.h"
#include "runtime/sizes.h"

static ${name}_handle *op;

static void check(es_status status) {
  if (status == ES_OK) return;
  fprintf(stderr, "error %d: %s\n", status, ${name}_last_error());
  exit(1);
}

/* A tensor's elements on the host and on the device. `first` is where element 0 lies among them. */
typedef struct {
  char *host, *device;
  size_t bytes, first;
} buffer;

/* Makes room for a tensor, and fills it with copies of `pattern`, in the order of memory. */
static buffer make(size_t itemsize, int rank, const int64_t *shape, const int64_t *strides,
                   const void *pattern, size_t period) {
  size_t count = 1, before = 0;
  for (int dim = 0; dim < rank; dim++) {
    size_t reach = (shape[dim] - 1) * llabs(strides[dim]);
    count = shape[dim] && count ? count + reach : 0;
    before += strides[dim] < 0 ? reach : 0;
  }
  size_t padding = -(before * itemsize) % 256;
  buffer made = {NULL, NULL, padding + count * itemsize, padding + before * itemsize};
  void *device;
  check(${name}_allocate(op, made.bytes, &device));
  made.device = device;
  made.host = calloc(made.bytes + 1, 1);
  if (!made.host) perror("calloc"), exit(1);
  for (size_t i = 0; i < count; i++)
    memcpy(made.host + padding + i * itemsize, (const char *)pattern + i % period * itemsize,
           itemsize);
  check(${name}_upload(op, made.device, made.host, made.bytes));
  return made;
}

/* The offset of the `n`th element in row-major order, or INT64_MIN past the last. */
static int64_t offset(int64_t n, int rank, const int64_t *shape, const int64_t *strides) {
  int64_t total = 0;
  while (rank--) {
    if (!shape[rank]) return INT64_MIN;
    total += n % shape[rank] * strides[rank];
    n /= shape[rank];
  }
  return n ? INT64_MIN : total;
}

/* The value of a float that has fewer than 32 bits. Codes from `special` up are not finite. */
__attribute__((unused))
static double widen(unsigned bits, int width, int fraction, int bias, unsigned special) {
  unsigned sign = 1u << (width - 1), size = bits & (sign - 1), one = 1u << fraction;
  int exponent = size >> fraction;
  double value = ldexp(size % one + (exponent ? one : 0), (exponent ? exponent : 1) - bias - fraction);
  if (special == sign && bits == sign) return NAN;
  if (size >= special) value = size % one ? NAN : INFINITY;
  return bits & sign ? -value : value;
}

int main(int count, char **words) {
  (void)count, (void)words;
$body
  ${name}_destroy(op);
  return 0;
}
