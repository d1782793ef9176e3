// The second-level cache is coherent, so a prefetch is safe even while another kernel writes.
ES_INLINE void es_prefetch_lines(const void* address, int lines) {
  for (int at = threadIdx.x; at < lines; at += blockDim.x)
    asm volatile("prefetch.global.L2 [%0];" ::"l"((const char*)address + 128 * at));
}

// A block's shared memory may be written only once that block has started.
ES_INLINE void es_cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed.aligned;"); }
ES_INLINE void es_cluster_wait() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }
ES_INLINE void es_cluster_release() {
  asm volatile("barrier.cluster.arrive.release.aligned;" ::: "memory");
}

// Stores at the same place in the shared memory of the cluster's first block.
ES_INLINE void es_send(float* place, float value) {
  asm volatile("{ .reg .u32 there; mapa.shared::cluster.u32 there, %0, 0;"
               " st.shared::cluster.f32 [there], %1; }"
               ::"r"((unsigned)__cvta_generic_to_shared(place)), "f"(value) : "memory");
}
