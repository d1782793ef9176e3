//: fma scalar fma|neon
static inline $T $name($T a, $T b, $T c) { return __builtin_fma$f(a, b, c); }

//: fma bytes64 avx512f
static inline $V $name($V a, $V b, $V c) { return __builtin_ia32_vfmadd${x86}_mask(a, b, c, -1, 4); }

//: fma bytes16|bytes32 fma
static inline $V $name($V a, $V b, $V c) {
#if __has_builtin(__builtin_elementwise_fma)
  return __builtin_elementwise_fma(a, b, c);
#else
  return __builtin_ia32_vfmadd$x86(a, b, c);
#endif
}

//: fma bytes16 neon
static inline $V $name($V a, $V b, $V c) {
  __asm__("fmla %0.$arm, %1.$arm, %2.$arm" : "+w"(c) : "w"(a), "w"(b));
  return c;
}

//: fma fma|neon
static inline $V $name($V a, $V b, $V c) { return ($V){[[__builtin_fma$f(a[#], b[#], c[#])]]}; }

//: fma either
static inline $V $name($V a, $V b, $V c) { return a * b + c; }

//: mul_words bytes32|bytes64 native avx2
/* Of operands under 2^32, as in Philox. gcc would make a constant's product of shifts and sums. */
static inline $V $name($V a, $V b) { __asm__("vpmuludq %2, %1, %0" : "=v"(a) : "v"(a), "v"(b)); return a; }

//: mul_words
static inline $V $name($V a, $V b) { return a * b; }

//: above bytes16|bytes32 sse2
/* The greater operand, or b where they are unordered. */
static inline $V $name($V a, $V b) { return __builtin_ia32_max$x86(a, b); }

//: above bytes64 avx512f
/* The greater operand, or b where they are unordered. */
static inline $V $name($V a, $V b) { __asm__("vmaxp$letter %2, %1, %0" : "=v"(a) : "v"(a), "v"(b)); return a; }

//: above
/* The greater operand, or b where they are unordered. */
static inline $V $name($V a, $V b) { return @select(__builtin_convertvector(a > b, $M), a, b); }

//: below bytes16|bytes32 sse2
/* The lesser operand, or b where they are unordered. */
static inline $V $name($V a, $V b) { return __builtin_ia32_min$x86(a, b); }

//: below bytes64 avx512f
/* The lesser operand, or b where they are unordered. */
static inline $V $name($V a, $V b) { __asm__("vminp$letter %2, %1, %0" : "=v"(a) : "v"(a), "v"(b)); return a; }

//: below
/* The lesser operand, or b where they are unordered. */
static inline $V $name($V a, $V b) { return @select(__builtin_convertvector(a < b, $M), a, b); }

//: max float
static inline $V $name($V a, $V b) { return ($V)(($I)@above(b, a) | (b != b)); }

//: min float
static inline $V $name($V a, $V b) { return ($V)(($I)@below(b, a) | (b != b)); }

//: max scalar integer
static inline $T $name($T a, $T b) { return a > b ? a : b; }

//: min scalar integer
static inline $T $name($T a, $T b) { return a < b ? a : b; }

//: max integer
static inline $V $name($V a, $V b) { $V m = ($V)(a > b); return (m & a) | (~m & b); }

//: min integer
static inline $V $name($V a, $V b) { $V m = ($V)(a < b); return (m & a) | (~m & b); }

//: abs scalar float
static inline $T $name($T x) { return __builtin_fabs$f(x); }

//: abs float
static inline $V $name($V x) { return ($V)(($U)x & ~($U)@splat(-0.0)); }

//: abs scalar
static inline $T $name($T x) { return x < 0 ? ($T)(0 - ($u)x) : x; }

//: abs
static inline $V $name($V x) { $U m = ($U)(x < 0); return ($V)((($U)x ^ m) - m); }

//: copysign
static inline $V $name($V x, $V y) {
  $U sign = ($U)@splat(-0.0);
  return ($V)((($U)x & ~sign) | (($U)y & sign));
}

//: floordiv scalar signed
static inline $T $name($T a, $T b) {
  if (b == 0 || b == -1) return b ? ($T)(0 - ($u)a) : 0;
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

//: floordiv scalar unsigned
static inline $T $name($T a, $T b) { return b ? a / b : 0; }

//: floordiv scalar float
static inline $T $name($T a, $T b) {
  if (b == 0) return a / b;
  $T rest = __builtin_fmod$f(a, b), q = (a - rest) / b;
  if (rest != 0 && (rest < 0) != (b < 0)) q -= 1;
  if (q == 0) return __builtin_copysign$f(0, a / b);
  $T whole = __builtin_floor$f(q);
  return q - whole > 0.5 ? whole + 1 : whole;
}

//: mod scalar signed
static inline $T $name($T a, $T b) {
  $T rest = b == 0 || b == -1 ? 0 : a % b;
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

//: mod scalar unsigned
static inline $T $name($T a, $T b) { return b ? a % b : 0; }

//: mod scalar float
static inline $T $name($T a, $T b) {
  $T rest = __builtin_fmod$f(a, b);
  if (rest == 0) return __builtin_copysign$f(0, b);
  return (rest < 0) != (b < 0) ? rest + b : rest;
}

//: pow scalar integer
static inline $T $name($T a, $T b) {
  if (b < 0) return a == 1 || a == -1 ? (b & 1 ? a : 1) : 0;
  uint64_t power = 1;
  for (uint64_t base = a, left = b; left; left >>= 1, base *= base)
    if (left & 1) power *= base;
  return ($T)power;
}

//: shl scalar
static inline $T $name($T a, $T n) { return ($u)n < $bits ? ($T)((uint64_t)a << n) : 0; }

//: shl
static inline $V $name($V a, $V n) {
  return ($V)(($U)a << (($U)n & ($bits - 1))) & ($V)(($U)n < $bits);
}

//: shr scalar
static inline $T $name($T a, $T n) { return ($u)n < $bits ? a >> n : a >> ($bits - 1) >> 1; }

//: shr
static inline $V $name($V a, $V n) {
  $V fits = ($V)(($U)n < $bits);
  return (fits & a >> (n & ($bits - 1))) | (~fits & a >> ($bits - 1) >> 1);
}

//: sqrt bytes16|bytes32 sse2
static inline $V $name($V x) {
#if __has_builtin(__builtin_elementwise_sqrt)
  return __builtin_elementwise_sqrt(x);
#else
  return __builtin_ia32_sqrt$x86(x);
#endif
}

//: sqrt bytes64 avx512f
static inline $V $name($V x) { __asm__("vsqrtp$letter %0, %0" : "+v"(x)); return x; }

//: sqrt bytes16 neon
static inline $V $name($V x) { __asm__("fsqrt %0.$arm, %0.$arm" : "+w"(x)); return x; }

//: rsqrt either
static inline $V $name($V x) { return 1 / @sqrt(x); }

//: whole bytes16|bytes32 avx2
#define $name(x, mode, arm) __builtin_ia32_round$x86(x, mode)

//: whole bytes64 avx512f
#define $name(x, mode, arm) ({ __asm__("vrndscalep$letter $$" #mode ", %0, %0" : "+v"(x)); x; })

//: whole bytes16 neon
#define $name(x, mode, arm) ({ __asm__(#arm " %0.$arm, %0.$arm" : "+w"(x)); x; })

//: floor native avx2|neon
static inline $V $name($V x) { return @whole(x, 9, frintm); }

//: ceil native avx2|neon
static inline $V $name($V x) { return @whole(x, 10, frintp); }

//: trunc native avx2|neon
static inline $V $name($V x) { return @whole(x, 11, frintz); }

//: round native avx2|neon
static inline $V $name($V x) { return @whole(x, 8, frintn); }

//: round scalar
static inline $T $name($T x) { return __builtin_rint$f(x); }

//: to_odd scalar
/* Rounds to a float32 that a second rounding, to fewer digits, leaves correctly rounded. */
static inline double $name(double x) {
  union { float real; uint32_t bits; } near = {(float)x};
  if (x != x || near.real == x) return near.real;
  near.bits = (near.bits - (__builtin_fabs(near.real) > __builtin_fabs(x))) | 1;
  return near.real;
}

//: decode f16 lanes16 avx512f
static inline $floats $name($V code) { $floats x; __asm__("vcvtph2ps %1, %0" : "=v"(x) : "vm"(code)); return x; }

//: decode f16 lanes8 f16c
static inline $floats $name($V code) { $floats x; __asm__("vcvtph2ps %1, %0" : "=x"(x) : "xm"(code)); return x; }

//: decode f16 lanes4 neon
static inline $floats $name($V code) { $floats x; __asm__("fcvtl %0.4s, %1.4h" : "=w"(x) : "w"(code)); return x; }

//: decode bf16
static inline $floats $name($V code) { return ($floats)(($codes)@widen(code) << 16); }

//: decode
static inline $floats $name($V code) {
  $M bits = @widen(code), size = bits & ((1 << ($bits - 1)) - 1);
  $floats normal = ($floats)((size << (23 - $digits)) + ((127 - $bias) << 23));
  $floats tiny = __builtin_convertvector(size, $floats) * $least;
  $floats x = @select:f32(size < 1 << $digits, tiny, normal);
  x = @select:f32(size > $largest, @splat:f32(__builtin_inff()), x);
  x = @select:f32($is_nan, @splat:f32(__builtin_nanf("")), x);
  return ($floats)(($codes)x | ($codes)(bits - size) << (32 - $bits));
}

//: encode f16 lanes16 avx512f
static inline $V $name($floats x) { $V code; __asm__("vcvtps2ph $$0, %1, %0" : "=v"(code) : "v"(x)); return code; }

//: encode f16 lanes8 f16c
static inline $V $name($floats x) { return ($V)__builtin_ia32_vcvtps2ph256(x, 0); }

//: encode f16 lanes4 neon
static inline $V $name($floats x) { $V code; __asm__("fcvtn %0.4h, %1.4s" : "=w"(code) : "w"(x)); return code; }

//: encode bf16
static inline $V $name($floats x) {
  $codes bits = ($codes)x, code = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return __builtin_convertvector(@select:u32(x != x, @splat:u32(0x7fc0), code), $V);
}

//: encode
static inline $V $name($floats x) {
  $codes size = ($codes)x & 0x7fffffff, odd = size >> (23 - $digits) & 1;
  $codes normal = (size - ((127 - $bias) << 23) + (1 << (22 - $digits)) - 1 + odd) >> (23 - $digits);
  /* Adding a number whose last place is the least subnormal rounds to a multiple of that. */
  $floats anchor = @splat:f32($least * 0x1p23f);
  $codes tiny = ($codes)(($floats)size + anchor) - ($codes)anchor;
  $M code = ($M)@select:u32(($M)size < (128 - $bias) << 23, tiny, normal);
  code = @select:i32(code > $largest, @splat:i32($overflow), code);
  code = @select:i32(x != x, @splat:i32($nan), code);
  return __builtin_convertvector(code | (($M)x >> 31 & 1 << ($bits - 1) & $is_signed), $V);
}
