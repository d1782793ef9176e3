//: exp_scaled f32
/* e^r * 2^n, for r within ln(2) / 2, where the low bits of `shifted` hold n + 254. The scale is
   two factors, so that results reach the subnormals and infinity. */
static inline $V $name($V r, $V shifted) {
  $V p = HORNER(r, 0.00139504857f, 0.00836888794f, 0.041666206f, 0.166665182f, 0.5f, 1.0f, 1.0f);
  $U half = ($U)shifted >> 1;
  return p * ($V)(half << 23) * ($V)((($U)shifted - half) << 23);
}

//: exp f32
static inline $V $name($V x) {
  x = @below(@splat(89.0f), @above(@splat(-176.0f), x));
  $V shifted = @fma(x, @splat(1.44269502f), @splat(0x1.8p23f + 254));
  $V n = shifted - (0x1.8p23f + 254);
  $V r = @fma(n, @splat(2.12194440e-4f), @fma(n, @splat(-0.693359375f), x));
  return @exp_scaled(r, shifted);
}

//: exp2 f32
static inline $V $name($V x) {
  x = @below(@splat(129.0f), @above(@splat(-254.0f), x));
  $V shifted = x + (0x1.8p23f + 254);
  return @exp_scaled((x - (shifted - (0x1.8p23f + 254))) * 0.693147182f, shifted);
}

//: expm1 f32
static inline $V $name($V x) {
  $V r = @below(@splat(40.0f), @above(@splat(-40.0f), x));
  $V shifted = @fma(r, @splat(1.44269502f), @splat(0x1.8p23f + 127)), n = shifted - (0x1.8p23f + 127);
  r = @fma(n, @splat(2.12194440e-4f), @fma(n, @splat(-0.693359375f), r));
  $V p = HORNER(r, 0.00139475579f, 0.00836722646f, 0.0416662656f, 0.166665375f, 0.5f);
  $V scale = ($V)(($U)shifted << 23), y = @fma(scale, @fma(p * r, r, r), scale - 1);
  return @select(x < 40.0f, @copysign(y, x), @exp(x));
}

//: half_sum f32
/* (e^a + sign * e^-a) / 2, which overflows a little later than e^a does. */
static inline $V $name($V a, float sign) {
  $V e = @exp(@select(a > 88.0f, a * 0.5f, a));
  return @select(a > 88.0f, e * 0.5f * e, (e + sign / e) * 0.5f);
}

//: cosh f32
static inline $V $name($V x) { return @half_sum(@abs(x), 1); }

//: sinh f32
static inline $V $name($V x) {
  $V a = @abs(x), s = a * a;
  $V p = HORNER(s, 0.000203771022f, 0.0083302157f, 0.166667178f);
  return @copysign(@select(a < 1, @fma(p * s, a, a), @half_sum(a, -1)), x);
}

//: expm1_reduced f64
/* e^r - 1, where x is r + n * ln(2). The low bits of `shifted` get n + 2046. */
static inline $V $name($V x, $V *shifted) {
  *shifted = @fma(x, @splat(1.4426950408889634), @splat(0x1.8p52 + 2046));
  $V n = *shifted - (0x1.8p52 + 2046);
  $V r = @fma(n, @splat(-1.9082149292705877e-10), @fma(n, @splat(-0x1.62e42feep-1), x));
  $V p = HORNER(r, 1.0 / 6227020800, 1.0 / 479001600, 1.0 / 39916800, 1.0 / 3628800, 1.0 / 362880, 1.0 / 40320, 1.0 / 5040, 1.0 / 720, 1.0 / 120, 1.0 / 24, 1.0 / 6, 0.5);
  return @fma(p * r, r, r);
}

//: exp f64
static inline $V $name($V x) {
  $V shifted, rest = @expm1_reduced(@below(@splat(710.0), @above(@splat(-1418.0), x)), &shifted);
  $U half = ($U)shifted >> 1;
  return (rest + 1) * ($V)(half << 52) * ($V)((($U)shifted - half) << 52);
}

//: tanh f64
static inline $V $name($V x) {
  $V shifted, rest = @expm1_reduced(@below(@splat(20.0), @abs(x)) * 2, &shifted);
  $V scale = ($V)((($U)shifted - 1023) << 52), e = @fma(scale, rest, scale - 1);
  return @copysign(e / (e + 2), x);
}

//: log f64
static inline $V $name($V x) {
  $M tiny = __builtin_convertvector(x < 0x1p-1022, $M);
  $U bits = ($U)@select(tiny, x * 0x1p54, x) + (0x3ff0000000000000 - 0x3fe6a09e667f3bcd);
  $V n = ($V)(bits >> 52 | 0x4330000000000000) - @select(tiny, @splat(0x1p52 + 1077), @splat(0x1p52 + 1023));
  $V f = ($V)((bits & 0xfffffffffffff) + 0x3fe6a09e667f3bcd) - 1, s = f / (f + 2), z = s * s;
  /* ln(1 + f) is 2 * atanh(s), and 2 * s is f - f * s. */
  $V p = HORNER(z, 2.0 / 21, 2.0 / 19, 2.0 / 17, 2.0 / 15, 2.0 / 13, 2.0 / 11, 2.0 / 9, 2.0 / 7, 2.0 / 5, 2.0 / 3);
  $V y = @fma(n, @splat(0x1.62e42feep-1), @fma(s, @fma(p, z, -f), n * 1.9082149292705877e-10) + f);
  $V odd = @select(__builtin_convertvector(x == 0, $M), @splat(-__builtin_inf()), ($V)(($I)x | (x < 0)));
  return @select(__builtin_convertvector((x > 0) & (x < __builtin_inf()), $M), y, odd);
}

//: sigmoid
static inline $V $name($V x) {
  $V e = @exp(-@abs(x));
  return @select(__builtin_convertvector(x < 0, $M), e, @splat(1)) / (1 + e);
}

//: tanh f32
static inline $V $name($V x) {
  $V a = @abs(x), s = a * a;
  $V p = HORNER(s, -0.00571703678f, 0.0206505787f, -0.0537434965f, 0.133314908f, -0.333332837f);
  $V far = 1 - 2 / (@exp(a + a) + 1);
  return @copysign(@select(a < 0.625f, @fma(p * s, a, a), far), x);
}

//: erf f32
static inline $V $name($V x) {
  $V a = @below(@splat(4.0f), @abs(x)), s = a * a;
  $V p = HORNER(s, 7.8891193e-05f, -0.000802084105f, 0.00518953521f, -0.0268544443f, 0.112836003f, -0.37612626f, 0.128379166f);
  $V q = HORNER(a, 0.0001855749f, -0.00293961563f, 0.0218053516f, -0.103037432f, -0.638225615f, -1.12704003f, -0.000353708921f);
  return @copysign(@select(a < 1, @fma(p, a, a), 1 - @exp(q)), x);
}

//: log_parts f32
/* Sets n and gives ln(m), where x is m * 2^n with m near 1. For other than positive finite x it
   gives the logarithm itself. */
static inline $V $name($V x, $V *n) {
  $I tiny = x < 0x1p-126f;
  $U bits = ($U)@select(tiny, x * 0x1p24f, x) - 0x3f3504f3;
  *n = __builtin_convertvector((($I)bits >> 23) - (tiny & 24), $V);
  $V f = ($V)((bits & 0x7fffff) + 0x3f3504f3) - 1;
  $V p = HORNER(f, -0.0785954595f, 0.128816217f, -0.131287679f, 0.141811967f, -0.166245535f, 0.200022861f, -0.250008106f, 0.333333164f, -0.5f);
  $V odd = @select(x == 0, @splat(-__builtin_inff()), ($V)(($I)x | (x < 0)));
  return @select((x > 0) & (x < __builtin_inff()), @fma(p * f, f, f), odd);
}

//: log f32
static inline $V $name($V x) {
  $V n, rest = @log_parts(x, &n);
  return @fma(n, @splat(0.693359375f), @fma(n, @splat(-2.12194440e-4f), rest));
}

//: log2 f32
static inline $V $name($V x) {
  $V n, rest = @log_parts(x, &n);
  return @fma(rest, @splat(1.44269502f), n);
}

//: log10 f32
static inline $V $name($V x) {
  $V n, rest = @log_parts(x, &n);
  return @fma(n, @splat(0.30078125f), @fma(rest, @splat(0.434294492f), n * 2.48745664e-4f));
}

//: log1p f32
static inline $V $name($V x) {
  $V u = 1 + x, y = @log(u);
  /* The second term makes up for the rounding of 1 + x. */
  $V exact = @select((u > 0) & (u < 0x1p24f), y + (x - (u - 1)) / u, y);
  return @select(u == 1, x, exact);
}
