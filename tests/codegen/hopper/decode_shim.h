// The decode emitter's helpers in plain C++, after the PTX manual's layouts. It has no clusters.

#define ES_INLINE inline

// Lanes meet at each `shim_barrier`, but warps take different numbers of steps. So one that is done
// idles there, until the thread that runs first in each round sees that all have come.
#undef __syncthreads
inline void __syncthreads() {
  static unsigned arrived, is_open;
  arrived++, is_open = false;
  while (!is_open) {
    shim_barrier();
    if (shim_thread == (shim_block % 2 ? THREADS - 1 : 0)) is_open = arrived % THREADS == 0;
  }
}

inline float __shfl_sync(unsigned, float value, unsigned lane) {
  return __uint_as_float(shim_exchange(__float_as_uint(value), shim_thread / 32 * 32 + lane));
}
inline long long __shfl_sync(unsigned, long long value, unsigned lane) {
  const unsigned from = shim_thread / 32 * 32 + lane;
  const unsigned long long low = shim_exchange(value, from);
  return low | (unsigned long long)shim_exchange(value >> 32, from) << 32;
}
inline float __shfl_xor_sync(unsigned mask, float value, unsigned by) {
  return __shfl_sync(mask, value, shim_thread % 32 ^ by);
}

inline unsigned shim_bfloat16(float a) {
  return a != a ? 0x7fff : (__float_as_uint(a) + 0x7fff + (__float_as_uint(a) >> 16 & 1)) >> 16;
}
inline unsigned shim_float16(float a) { return __builtin_bit_cast(unsigned short, (_Float16)a); }
inline float shim_from_bfloat16(unsigned bits) { return __uint_as_float(bits << 16); }
inline float shim_from_float16(unsigned bits) {
  return __builtin_bit_cast(_Float16, (unsigned short)bits);
}

// m16n8k16: lane `4 * g + q` has rows g and g + 8 of `a`, column g of `b`, and terms 2q, 2q + 1 of
// each half of the depth. Its sums are those rows at columns 2q and 2q + 1.
template <float (*VALUE)(unsigned)>
void shim_mma(float* sums, const unsigned (&a)[4], const unsigned (&b)[2]) {
  static struct { unsigned a[4], b[2]; } posted[THREADS];
  const auto lanes = posted + shim_thread / 32 * 32;
  const unsigned g = shim_thread % 32 / 4, q = shim_thread % 4;
  posted[shim_thread] = {{a[0], a[1], a[2], a[3]}, {b[0], b[1]}};
  shim_barrier();
  for (int half = 0; half < 2; half++)
    for (int pair = 0; pair < 4; pair++)
      for (int at = 0; at < 4; at++) {
        const unsigned row = lanes[4 * g + pair].a[2 * half + at / 2];
        const unsigned column = lanes[4 * (2 * q + at % 2) + pair].b[half];
        sums[at] += VALUE(row & 0xffff) * VALUE(column & 0xffff);
        sums[at] += VALUE(row >> 16) * VALUE(column >> 16);
      }
  shim_barrier();
}

#define SHIM_TYPE(NAME) \
  inline unsigned es_pack_##NAME(float low, float high) { \
    return shim_##NAME(low) | shim_##NAME(high) << 16; \
  } \
  inline void es_mma_##NAME(float* sums, unsigned a0, unsigned a1, unsigned a2, unsigned a3, \
                            unsigned b0, unsigned b1) { \
    shim_mma<shim_from_##NAME>(sums, {a0, a1, a2, a3}, {b0, b1}); \
  }
SHIM_TYPE(float16) SHIM_TYPE(bfloat16)

inline float es_float8_e4m3fn(unsigned word, int at) {  // without its NaN
  const unsigned code = word >> 8 * at;
  return shim_from_float16((code & 0x80) << 8 | (code & 0x7f) << 7) * 256;
}

template <int HALF> unsigned es_pair(unsigned first, unsigned second) {
  return (first >> 16 * HALF & 0xffff) | second >> 16 * HALF << 16;
}

template <int WORDS> void es_read_once(unsigned (&words)[WORDS], const void* address, bool ok) {
  struct alignas(4 * WORDS) Run { unsigned at[WORDS]; };
  for (int at = 0; at < WORDS; at++) words[at] = ok ? ((const Run*)address)->at[at] : 0;
}

inline void es_prefetch_line(const volatile void* address) { *(const volatile char*)address; }
