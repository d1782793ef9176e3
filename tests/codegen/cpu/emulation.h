/* The x86 matrix instructions in plain C, from their descriptions in Intel's manual.
   Operands come in the assembler's order: second source, first source, destination. */
#include <stdint.h>
#include <string.h>

static float widened(const void *p, int i) {
  uint32_t bits = (uint32_t)((const uint16_t *)p)[i] << 16;
  float x;
  memcpy(&x, &bits, 4);
  return x;
}

static void vpdpbusd(const void *second, const void *first, void *total) {
  for (int i = 0; i < 64; i++)
    ((int32_t *)total)[i / 4] += ((const uint8_t *)first)[i] * ((const int8_t *)second)[i];
}

static void vdpbf16ps(const void *second, const void *first, void *total) {
  for (int i = 0; i < 32; i++) ((float *)total)[i / 2] += widened(first, i) * widened(second, i);
}

static __thread int8_t tmm[8][16][64];
static __thread int configured;

static void ldtilecfg(const void *p) {
  uint8_t wanted[64] = {1};
  for (int t = 0; t < 8; t++) wanted[16 + 2 * t] = 64, wanted[48 + t] = 16;
  configured = !memcmp(p, wanted, 64);
}

static void tilerelease(void) { configured = 0; }

static void tilezero(int t) { memset(tmm[t], 0, 1024); }

static void tileloadd(const void *p, long pitch, int t) {
  for (int row = 0; row < 16; row++) memcpy(tmm[t][row], (const char *)p + row * pitch, 64);
}

static void tilestored(int t, void *p, long pitch) {
  if (!configured) __builtin_trap();
  for (int row = 0; row < 16; row++) memcpy((char *)p + row * pitch, tmm[t][row], 64);
}

static void tdpbssd(int b, int a, int c) {
  for (int m = 0; m < 16; m++)
    for (int n = 0; n < 16; n++)
      for (int k = 0; k < 64; k++)
        ((int32_t *)tmm[c][m])[n] += tmm[a][m][k] * tmm[b][k / 4][n * 4 + k % 4];
}

static void tdpbf16ps(int b, int a, int c) {
  for (int m = 0; m < 16; m++)
    for (int n = 0; n < 16; n++)
      for (int k = 0; k < 32; k++)
        ((float *)tmm[c][m])[n] += widened(tmm[a][m], k) * widened(tmm[b][k / 2], n * 2 + k % 2);
}
