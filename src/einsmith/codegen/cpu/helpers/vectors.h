//: splat
static inline $V $name($T x) { return ($V){[[x]]}; }

//: load
static inline $V $name(const void *p) {
  typedef $V __attribute__((aligned(1), may_alias)) unaligned;
  return *(const unaligned *)p;
}

//: store
/* Not memcpy: with AVX-512, gcc 12.2 miscopies some constants of over 16 bytes (bug 108599). */
static inline void $name(void *p, $V v) {
  typedef $V __attribute__((aligned(1), may_alias)) unaligned;
  *(unaligned *)p = v;
}

//: store_first
/* In parts of 16 bytes, which gcc's bug 108599 spares. */
static inline __attribute__((always_inline)) void $name(void *p, $V v, int size) {
  int whole = size / 16 * 16;
  #pragma GCC unroll 8
  for (int at = 0; at < whole; at += 16) __builtin_memcpy((char *)p + at, (char *)&v + at, 16);
  __builtin_memcpy((char *)p + whole, (char *)&v + whole, size - whole);
}

//: select
static inline $V $name($M mask, $V a, $V b) {
  $I m = __builtin_convertvector(mask, $I);
  return ($V)((m & ($I)a) | (~m & ($I)b));
}

//: any bytes32 avx2
static inline int $name($M mask) { return __builtin_ia32_movmskps256(($F)mask) != 0; }

//: any bytes16 sse2
static inline int $name($M mask) { return __builtin_ia32_movmskps(($F)mask) != 0; }

//: any bytes64 avx512dq
static inline int $name($M mask) { return __builtin_ia32_cvtd2mask512(mask) != 0; }

//: any
static inline int $name($M mask) {
  int found = 0;
  for (int i = 0; i < $W; i++) found |= mask[i];
  return found != 0;
}

//: load_masked bytes64 word avx512dq
static inline $V $name(const void *p, $M mask, $V other) {
  uint16_t k = __builtin_ia32_cvtd2mask512(($words)__builtin_convertvector(mask, $I));
  return ($V)__builtin_ia32_loadups512_mask(p, ($F)other, k);
}

//: load_masked bytes16|bytes32 word avx2
static inline $V $name(const void *p, $M mask, $V other) {
  $V v = @load_or_zero(p, mask);
  return ($V)(($I)v | (~__builtin_convertvector(mask, $I) & ($I)other));
}

//: load_masked
static inline $V $name(const void *p, $M mask, $V other) {
  if (!@any:i32(~mask)) return @load(p);
  $T lanes[$W];
  @store(lanes, other);
  for (int i = 0; i < $W; i++)
    if (mask[i]) __builtin_memcpy(lanes + i, (const char *)p + i * sizeof($T), sizeof($T));
  return @load(lanes);
}

//: load_or_zero bytes32 word avx2
static inline $V $name(const void *p, $M mask) {
  return ($V)__builtin_ia32_maskloadps256(p, ($words)__builtin_convertvector(mask, $I));
}

//: load_or_zero bytes16 word avx2
static inline $V $name(const void *p, $M mask) {
  return ($V)__builtin_ia32_maskloadps(p, ($words)__builtin_convertvector(mask, $I));
}

//: load_or_zero
static inline $V $name(const void *p, $M mask) { return @load_masked(p, mask, ($V){0}); }

//: store_masked bytes64 word avx512dq
static inline void $name(void *p, $M mask, $V v) {
  uint16_t k = __builtin_ia32_cvtd2mask512(($words)__builtin_convertvector(mask, $I));
  __builtin_ia32_storeups512_mask(p, ($F)v, k);
}

//: store_masked bytes32 word avx2
static inline void $name(void *p, $M mask, $V v) {
  __builtin_ia32_maskstoreps256(p, ($words)__builtin_convertvector(mask, $I), ($F)v);
}

//: store_masked
static inline void $name(void *p, $M mask, $V v) {
  if (!@any:i32(~mask)) return @store(p, v);
  $T lanes[$W];
  @store(lanes, v);
  for (int i = 0; i < $W; i++)
    if (mask[i]) __builtin_memcpy((char *)p + i * sizeof($T), lanes + i, sizeof($T));
}

//: gather
static inline $V $name(const void *p, $M at) {
  typedef $T __attribute__((aligned(1))) element;
  const element *q = p;
  return ($V){[[q[at[#]] ]]};
}

//: gather_masked bytes32 size4 avx2
static inline $V $name(const void *p, $M at, $M mask, $V other) {
  __asm__("vgatherdps %1, (%2,%3,4), %0" : "+&x"(other), "+&x"(mask) : "r"(p), "x"(at) : "memory");
  return other;
}

//: gather_masked
static inline $V $name(const void *p, $M at, $M mask, $V other) {
  typedef $T __attribute__((aligned(1))) element;
  const element *q = p;
  return ($V){[[mask[#] ? q[at[#]] : other[#] ]]};
}

//: gather_far size4 lanes4 avx2
static inline $V $name(const void *p, $far at, $M mask, $V other) {
  __asm__("vgatherqps %1, (%2,%3,4), %0" : "+&x"(other), "+&x"(mask) : "r"(p), "x"(at) : "memory");
  return other;
}

//: gather_far
static inline $V $name(const void *p, $far at, $M mask, $V other) {
  typedef $T __attribute__((aligned(1))) element;
  const element *q = p;
  return ($V){[[mask[#] ? q[at[#]] : other[#] ]]};
}

//: widen size1 lanes8 avx2
static inline $M $name($V v) {
  int64_t __attribute__((vector_size(16))) bytes = {(int64_t)v};
  $M r;
  __asm__("vpmov${extend}xbd %1, %0" : "=v"(r) : "v"(bytes));
  return r;
}

//: widen size1 lanes16 avx512bw
static inline $M $name($V v) {
  $M r;
  __asm__("vpmov${extend}xbd %1, %0" : "=v"(r) : "v"(v));
  return r;
}

//: widen size2 wide avx2
static inline $M $name($V v) {
  $M r;
  __asm__("vpmov${extend}xwd %1, %0" : "=v"(r) : "v"(v));
  return r;
}

//: widen
static inline $M $name($V v) { return __builtin_convertvector(v, $M); }

//: as_mask bytes32 size8 avx2
static inline $M $name($V test) {
  $F x = ($F)test;
  return ($M)__builtin_ia32_shufps(__builtin_ia32_vextractf128_ps256(x, 0),
                                   __builtin_ia32_vextractf128_ps256(x, 1), 0x88);
}

//: as_mask
static inline $M $name($V test) { return __builtin_convertvector(test, $M); }
