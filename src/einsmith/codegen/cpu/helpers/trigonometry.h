//: sine f32 fma|neon
/* sin(x + quarters * pi / 2), for x up to 2^15 in size. */
static inline $V $name($V x, int quarters) {
  $V shifted = @fma(x, @splat(0.636619747f), @splat(0x1.8p23f)), n = shifted - 0x1.8p23f;
  $V r = @fma(n, @splat(-0x1.921fb6p0f), x);
  r = @fma(n, @splat(0x1.ee59dap-50f), @fma(n, @splat(0x1.777a5cp-25f), r));
  $V s = r * r;
  $V odd = HORNER(s, -0.000195052387f, 0.00833209045f, -0.166666538f);
  $V even = HORNER(s, 2.44249204e-05f, -0.00138872513f, 0.0416666456f, -0.5f, 1.0f);
  $U turn = ($U)shifted + quarters;
  return ($V)(($U)@select((turn & 1) != 0, even, @fma(odd * s, r, r)) ^ (turn & 2) << 30);
}

//: sin f32 fma|neon
static inline $V $name($V x) {
  $V y = @select(x == 0, x, @sine(x, 0));
  if (@any:i32(@abs(x) > 0x1p15f))
    for (int i = 0; i < $W; i++)
      if (__builtin_fabsf(x[i]) > 0x1p15f) y[i] = __builtin_sinf(x[i]);
  return y;
}

//: cos f32 fma|neon
static inline $V $name($V x) {
  $V y = @sine(x, 1);
  if (@any:i32(@abs(x) > 0x1p15f))
    for (int i = 0; i < $W; i++)
      if (__builtin_fabsf(x[i]) > 0x1p15f) y[i] = __builtin_cosf(x[i]);
  return y;
}

//: from_right_angles f32
/* count * pi / 2 - angle, with the bits of pi that a float lacks. */
static inline $V $name($V angle, float count) {
  return count * 0x1.921fb6p0f - (angle + count * 0x1.777a5cp-25f);
}

//: atan2 f32
static inline $V $name($V y, $V x) {
  $V a = @abs(y), b = @abs(x);
  $V t = @select(a > b, b, a) / @select(a > b, a, b);
  t = @select(a == b, @select(a == 0, a, @splat(1.0f)), t);
  $V s = t * t;
  $V p = HORNER(s, 0.00298226229f, -0.0166127551f, 0.0436065905f, -0.0758525059f, 0.10681238f, -0.142148286f, 0.199942201f, -0.333331704f);
  $V angle = @fma(p * s, t, t);
  angle = @select(a > b, @from_right_angles(angle, 1), angle);
  return @copysign(@select(($I)x < 0, @from_right_angles(angle, 2), angle), y);
}

//: atan f32
static inline $V $name($V x) { return @atan2(x, @splat(1.0f)); }

//: asin_reduced f32
/* asin(a) for a up to 1/2, and beyond that acos(a). */
static inline $V $name($V a) {
  $V s = @select(a > 0.5f, (1 - a) * 0.5f, a * a), t = @select(a > 0.5f, @sqrt(s) * 2, a);
  $V p = HORNER(s, 0.0421460979f, 0.0241948012f, 0.0454662591f, 0.0749534369f, 0.166667506f);
  return @fma(p * s, t, t);
}

//: asin f32
static inline $V $name($V x) {
  $V a = @abs(x), angle = @asin_reduced(a);
  return @copysign(@select(a > 0.5f, @from_right_angles(angle, 1), angle), x);
}

//: acos f32
static inline $V $name($V x) {
  $V a = @abs(x), angle = @asin_reduced(a);
  $V far = @select(x < 0, @from_right_angles(angle, 2), angle);
  return @select(a > 0.5f, far, @from_right_angles(@copysign(angle, x), 1));
}
