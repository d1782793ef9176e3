// Stream-K. Whole tiles go round until under two rounds are left; then each cluster takes an equal
// run of the remaining steps, last tile first. A tile is thus cut once at most, and a block waits
// only for work that an earlier block did first.
template <int GRID, int CLUSTER>
struct es_shares {
  int tile, start, stop, steps, whole, low, high;

  __device__ es_shares(int tiles, int depth) : tile((int)blockIdx.x - GRID), steps(depth) {
    whole = tiles < GRID || tiles % GRID == 0 || !depth ? tiles : (tiles / GRID - 1) * GRID;
    const int left = (tiles - whole) / CLUSTER * steps, own = blockIdx.x / CLUSTER;
    low = (long long)left * own / (GRID / CLUSTER);
    high = (long long)left * (own + 1) / (GRID / CLUSTER);
  }
  __device__ bool next() {
    start = 0, stop = steps;
    if (tile + GRID < whole) return tile += GRID, true;
    if (high <= low) return false;
    const int last = (high - 1) / steps;
    tile = whole + last * CLUSTER + blockIdx.x % CLUSTER;
    start = max(low - last * steps, 0), stop = high - last * steps;
    high = last * steps;
    return true;
  }
  __device__ bool is_unfinished() const { return stop < steps; }
};

template <class T>
struct __align__(16) es_four { T at[4]; };

template <class T, int ROWS, int COLUMNS>
ES_INLINE void es_hand_over(const T (&sums)[ROWS][COLUMNS], void* memory) {
#pragma unroll
  for (int at = 0; at < ROWS * COLUMNS / 4; at++) {
    const T* own = &sums[at * 4 / COLUMNS][at * 4 % COLUMNS];
    ((es_four<T>*)memory)[at * 32 + threadIdx.x % 32] = {own[0], own[1], own[2], own[3]};
  }
}

template <class T, int ROWS, int COLUMNS>
ES_INLINE void es_take_over(T (&sums)[ROWS][COLUMNS], void* memory) {
#pragma unroll
  for (int at = 0; at < ROWS * COLUMNS / 4; at++) {
    const es_four<T> found = ((es_four<T>*)memory)[at * 32 + threadIdx.x % 32];
#pragma unroll
    for (int c = 0; c < 4; c++) sums[at * 4 / COLUMNS][at * 4 % COLUMNS + c] += found.at[c];
  }
}

ES_INLINE void es_raise(int* flag) {
  __syncwarp();
  if (threadIdx.x % 32 == 0) asm volatile("st.release.gpu.global.u32 [%0], 1;" :: "l"(flag) : "memory");
}

ES_INLINE void es_await_flag(int* flag) {
  unsigned is_raised;
  do asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(is_raised) : "l"(flag) : "memory");
  while (!is_raised);
  __syncwarp();
}
