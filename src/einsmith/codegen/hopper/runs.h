template <int WORDS>
struct __align__(4 * WORDS) es_words { unsigned at[WORDS]; };

template <int WORDS>
ES_INLINE void es_read(unsigned (&words)[WORDS], const void* address, bool ok) {
  const es_words<WORDS> found = ok ? *(const es_words<WORDS>*)address : es_words<WORDS>{};
#pragma unroll
  for (int at = 0; at < WORDS; at++) words[at] = found.at[at];
}

// For what is read once: it leaves the first-level cache to the other operand.
template <int WORDS>
ES_INLINE void es_stream(unsigned (&words)[WORDS], const void* address, bool ok) {
  if constexpr (WORDS < 4) {
    es_read(words, address, ok);
  } else {
    words[0] = words[1] = words[2] = words[3] = 0;
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0;"
                 " @p ld.global.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4]; }"
                 : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
                 : "l"(address), "r"((unsigned)ok));
  }
}

// (word & mask) ^ one, which the compiler would make two instructions.
ES_INLINE unsigned es_bits(unsigned word, unsigned mask, unsigned one) {
  unsigned bits;
  asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(bits) : "r"(word), "r"(mask), "r"(one));
  return bits;
}

// Arithmetic on pairs of 16-bit floats.
#define ES_PAIRS(type, suffix)                                                       \
  ES_INLINE unsigned es_sub_##type(unsigned a, unsigned b) {                         \
    asm("sub.rn." suffix " %0, %0, %1;" : "+r"(a) : "r"(b));                         \
    return a;                                                                        \
  }                                                                                  \
  ES_INLINE unsigned es_mul_##type(unsigned a, unsigned b) {                         \
    asm("mul.rn." suffix " %0, %0, %1;" : "+r"(a) : "r"(b));                         \
    return a;                                                                        \
  }                                                                                  \
  ES_INLINE unsigned es_fma_##type(unsigned a, unsigned b, unsigned c) {             \
    asm("fma.rn." suffix " %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));             \
    return a;                                                                        \
  }
ES_PAIRS(bfloat16, "bf16x2")
ES_PAIRS(float16, "f16x2")

// Two float8 values as two float16 ones, which hold them exactly.
ES_INLINE unsigned es_halves_of_e4m3(unsigned short pair) {
  unsigned halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
  return halves;
}

ES_INLINE unsigned es_halves_of_e5m2(unsigned short pair) {
  return __byte_perm(pair, 0, 0x1404);
}

template <int AT>
ES_INLINE float es_half(unsigned halves) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((unsigned short)(halves >> 16 * AT)));
  return value;
}
