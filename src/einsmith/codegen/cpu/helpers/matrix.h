//: vnni
/* Adds four products of an unsigned byte of a and a signed byte of b to each lane. */
static inline $V $name($V c, $M a, $M b) {
  __asm__("vpdpbusd %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
  return c;
}

//: avx512_bf16
/* Adds two products of bfloat16 values to each lane. */
static inline $V $name($V c, $M a, $M b) {
  __asm__("vdpbf16ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
  return c;
}

//: sdot
/* Adds four products of signed bytes to each lane. */
static inline $V $name($V c, $M a, $M b) {
  __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(c) : "w"(a), "w"(b));
  return c;
}
