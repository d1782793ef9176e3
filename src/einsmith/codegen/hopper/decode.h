#define ES_MMA(NAME, KIND)                                                                      \
  ES_INLINE void es_mma_##NAME(float* sums, unsigned a0, unsigned a1, unsigned a2, unsigned a3, \
                               unsigned b0, unsigned b1) {                                      \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." KIND "." KIND ".f32"                           \
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                      \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                            \
        : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));                                \
  }
ES_MMA(float16, "f16")
ES_MMA(bfloat16, "bf16")

// The same half of two words.
template <int HALF>
ES_INLINE unsigned es_pair(unsigned first, unsigned second) {
  return __byte_perm(first, second, HALF ? 0x7632 : 0x5410);
}

// Byte `at` of a word of float8 codes.
#define ES_FLOAT8(NAME, KIND)                                                                   \
  ES_INLINE float es_float8_##NAME(unsigned word, int at) {                                     \
    unsigned pair;                                                                              \
    float value;                                                                                \
    asm("cvt.rn.f16x2." KIND " %0, %1;" : "=r"(pair) : "h"((short)(word >> at / 2 * 16)));      \
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((short)(pair >> at % 2 * 16)));               \
    return value;                                                                               \
  }
ES_FLOAT8(e4m3fn, "e4m3x2")
ES_FLOAT8(e5m2, "e5m2x2")

// Zeros unless `ok`. A hint to fetch more than the line cost 6% of an H200's bandwidth.
ES_INLINE void es_read_once(unsigned (&words)[4], const void* address, bool ok) {
  words[0] = words[1] = words[2] = words[3] = 0;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0;"
               " @p ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4]; }"
               : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
               : "l"(address), "r"((unsigned)ok));
}

ES_INLINE void es_read_once(unsigned (&words)[2], const void* address, bool ok) {
  words[0] = words[1] = 0;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p ld.global.v2.u32 {%0, %1}, [%2]; }"
               : "+r"(words[0]), "+r"(words[1])
               : "l"(address), "r"((unsigned)ok));
}

ES_INLINE void es_prefetch_line(const volatile void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// An inbox is shared memory that a cluster's blocks write. Its barrier counts their bytes.
ES_INLINE void es_open_inbox(float* barrier, unsigned bytes) {
  const unsigned at = __cvta_generic_to_shared(barrier);
  if (threadIdx.x == 0)
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1; fence.mbarrier_init.release.cluster;"
                 ::"r"(at) : "memory");
  __syncwarp();  // without it, racecheck warns of the arrival, though one thread does both
  if (threadIdx.x == 0)
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 ::"r"(at), "r"(bytes) : "memory");
  __syncwarp();
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}

ES_INLINE void es_await_cluster() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

// Writes `value` to `place` in the block `rank`.
ES_INLINE void es_send(float* place, float value, float* barrier, unsigned rank) {
  asm volatile("{ .reg .b32 there, counter;"
               " mapa.shared::cluster.u32 there, %0, %3; mapa.shared::cluster.u32 counter, %2, %3;"
               " st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32"
               " [there], %1, [counter]; }"
               ::"r"((unsigned)__cvta_generic_to_shared(place)), "r"(__float_as_uint(value)),
                 "r"((unsigned)__cvta_generic_to_shared(barrier)), "r"(rank) : "memory");
}

ES_INLINE void es_await_inbox(float* barrier) {
  asm volatile("{ .reg .pred done; again:"
               " mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [%0], 0;"
               " @!done bra again; }"
               ::"r"((unsigned)__cvta_generic_to_shared(barrier)) : "memory");
}
