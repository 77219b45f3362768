// Attention on a paged bf16 cache, after the design of FlashAttention-3.
//
// An SM runs one persistent thread block. A job is one KV head and a tile of 128 query heads, which belong to
// several tokens, so that short chunks fill their tiles too. A producer warpgroup copies blocks of keys and
// values into a ring. Two consumer warpgroups take turns at the tensor cores, each doing its softmax meanwhile.
// HEAD_DIM, KV_HEADS, GROUP (query heads for each KV head) and WINDOW (0 for none) are defined by the caller.
//
// A kernel supplies a type of job, which adds these to Tokens: first_block(), shortest(), and for a row of the
// tile length_of(), query_head() and output_head().

#include "hopper.cuh"
#include "wgmma.cuh"

constexpr int BLOCK_M = 128, BLOCK_N = HEAD_DIM <= 128 ? 128 : 64, PAGE_TOKENS = 16, BLOCK_PAGES = BLOCK_N / PAGE_TOKENS;
constexpr int STAGES = 5, QUERY_STAGES = HEAD_DIM <= 128 ? 2 : 1;
constexpr int CHUNKS = HEAD_DIM / 8, PASS_ROWS = 128 / CHUNKS;  // a producer thread copies 16 bytes in each pass
constexpr int WARPS = 8, PRODUCER_REGISTERS = 40, CONSUMER_REGISTERS = 232;

template <int ROWS>
struct alignas(1024) Tile {
  unsigned char panels[HEAD_DIM / 64][ROWS][128];

  __device__ u32 chunk(int row, int index) const { return shared_address(&panels[index / 8][row][(index % 8 ^ row % 8) * 16]); }
};

template <int ROWS, int SIZE>
struct Queue {
  Tile<ROWS>* tiles;
  u32 barriers;  // SIZE that say a tile is full, then SIZE that say it is empty
  Ring<SIZE> ring;

  __device__ Tile<ROWS>& await_empty() { barrier_wait(barriers + 8 * (SIZE + ring.stage), ring.parity ^ 1); return tiles[ring.stage]; }
  __device__ void fill() { barrier_arrive_after_copies(barriers + 8 * ring.stage); ring.advance(); }
  __device__ int await_full() {
    const int stage = ring.stage;
    barrier_wait(barriers + 8 * stage, ring.parity);
    ring.advance();
    return stage;
  }
  __device__ void release(int stage) { barrier_arrive_if(threadIdx.x % 32 == 0, barriers + 8 * (SIZE + stage)); }
  __device__ void init() {
    if (threadIdx.x < 2 * SIZE) barrier_init(barriers + 8 * threadIdx.x, threadIdx.x < SIZE ? 128 : WARPS);
  }
};
using QueryQueue = Queue<BLOCK_M, QUERY_STAGES>;
using CacheQueue = Queue<BLOCK_N, STAGES>;

struct Shared {
  Tile<BLOCK_M> queries[QUERY_STAGES];
  Tile<BLOCK_N> stages[STAGES];
  unsigned long long query_barriers[2 * QUERY_STAGES], barriers[2 * STAGES];
};
extern "C" __device__ const int shared_bytes = sizeof(Shared);

// A tile's query tokens, and the cached ones that they attend to.
struct Tokens {
  int tokens, first_page, length, kv_head;  // no token attends to more than `length`

  __device__ int end_block() const { return (length + BLOCK_N - 1) / BLOCK_N; }
  __device__ bool has(int row) const { return row < tokens * GROUP; }
  __device__ size_t head_of(int token, int row) const { return ((size_t)token * KV_HEADS + kv_head) * GROUP + row % GROUP; }
};

struct Tensors {
  const uint4* queries;        // [tokens, heads, HEAD_DIM] bf16
  const uint4 *keys, *values;  // [pages, KV_HEADS, PAGE_TOKENS, HEAD_DIM] bf16
  const int* pages;
  u32* out;                    // [any, heads, HEAD_DIM] bf16
  float* lse;                  // [any, heads]: each output's log-sum-exp in base 2, or null
};

// Copy one block of keys or values. `page` is in the lane of its number. Tokens past the end become zeros.
__device__ __forceinline__ void copy_block(CacheQueue& queue, const uint4* cache, const Tokens& job, int block, int page) {
  const int thread = threadIdx.x % 128, tokens_left = job.length - block * BLOCK_N - thread / CHUNKS;
  const Tile<BLOCK_N>& tile = queue.await_empty();
#pragma unroll
  for (int index = 0; index < BLOCK_PAGES; index++) {
    const uint4* source = cache + (size_t)(__shfl_sync(~0u, page, index) * KV_HEADS + job.kv_head) * (PAGE_TOKENS * CHUNKS) + thread;
#pragma unroll
    for (int row = 0; row < PAGE_TOKENS; row += PASS_ROWS)
      copy_16_or_zero(tile.chunk(row + thread / CHUNKS, thread % CHUNKS) + index * PAGE_TOKENS * 128,
                      source + row * CHUNKS, index * PAGE_TOKENS + row < tokens_left);
  }
  queue.fill();
}

// Copy a job's queries, and then its blocks in the order of their use, in which keys run one block ahead.
template <typename Job>
__device__ __forceinline__ void produce(QueryQueue& query_queue, CacheQueue& queue, const Job& job, const Tensors& tensors) {
  const int thread = threadIdx.x % 128, last_page = (job.length - 1) / PAGE_TOKENS;
  const Tile<BLOCK_M>& tile = query_queue.await_empty();
#pragma unroll 2
  for (int row = thread / CHUNKS; row < BLOCK_M; row += PASS_ROWS)
    copy_16_or_zero(tile.chunk(row, thread % CHUNKS), tensors.queries + job.query_head(job.has(row) ? row : 0) * CHUNKS + thread % CHUNKS, job.has(row));
  query_queue.fill();
  int earlier_page = 0;
#pragma unroll 1
  for (int block = job.first_block(); block <= job.end_block(); block++) {
    const int page = __ldcg(tensors.pages + job.first_page + min(block * BLOCK_PAGES + thread % BLOCK_PAGES, last_page));
    if (block < job.end_block()) copy_block(queue, tensors.keys, job, block, page);
    if (block > job.first_block()) copy_block(queue, tensors.values, job, block - 1, earlier_page);
    earlier_page = page;
  }
}

// The online softmax of a thread's two rows, in base 2. Accumulator i belongs to row i / 2 % 2.
struct Softmax {
  float scale;
  int lengths[2];  // the tokens that each row attends to
  float maxima[2] = {-1e30f, -1e30f}, sums[2] = {}, rescales[2];

  __device__ void mask(float (&scores)[BLOCK_N / 2], int block) const {
#pragma unroll
    for (int i = 0; i < BLOCK_N / 2; i++) {
      const int ahead = lengths[i / 2 % 2] - block * BLOCK_N - threadIdx.x % 4 * 2, column = i / 4 * 8 + i % 2;
      if (column >= ahead || (WINDOW && column < ahead - WINDOW)) scores[i] = __int_as_float(0xFF800000);
    }
  }

  // Turn a block's scores into weights.
  template <typename Job>
  __device__ void update(float (&scores)[BLOCK_N / 2], const Job& job, int block) {
    if ((block + 1) * BLOCK_N > job.shortest() || (WINDOW && block * BLOCK_N < job.length - WINDOW)) mask(scores, block);
#pragma unroll
    for (int row = 0; row < 2; row++) {
      float largest = fmaxf(scores[2 * row], scores[2 * row + 1]);
#pragma unroll
      for (int i = 4 + 2 * row; i < BLOCK_N / 2; i += 4) largest = fmaxf(largest, fmaxf(scores[i], scores[i + 1]));
      largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, 1));
      largest = fmaxf(maxima[row], fmaxf(largest, __shfl_xor_sync(~0u, largest, 2)) * scale);
      rescales[row] = fast_exp2(maxima[row] - largest);
      maxima[row] = largest;
      sums[row] *= rescales[row];
    }
#pragma unroll
    for (int i = 0; i < BLOCK_N / 2; i++) {
      scores[i] = fast_exp2(fmaf(scores[i], scale, -maxima[i / 2 % 2]));
      sums[i / 2 % 2] += scores[i];
    }
  }
};

__device__ __forceinline__ void start_scores(float (&scores)[BLOCK_N / 2], u32 queries, u32 keys) {
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < HEAD_DIM / 16; step++)
    wgmma_shared(scores, swizzled_descriptor(queries) + step / 4 * BLOCK_M * 8 + step % 4 * 2,
                 swizzled_descriptor(keys) + step / 4 * BLOCK_N * 8 + step % 4 * 2, step > 0);
  wgmma_commit();
}

__device__ __forceinline__ void start_output(float (&acc)[HEAD_DIM / 2], const u32 (&weights)[BLOCK_N / 16][4], u32 values) {
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < BLOCK_N / 16; step++)
    wgmma<true>(acc, weights[step], swizzled_descriptor(values, BLOCK_N * 128) + step * 128);
  wgmma_commit();
}

__device__ __forceinline__ void round_weights(const float (&scores)[BLOCK_N / 2], u32 (&weights)[BLOCK_N / 16][4]) {
#pragma unroll
  for (int i = 0; i < BLOCK_N / 4; i++) weights[i / 4][i % 4] = round_to_bf16x2(scores[2 * i], scores[2 * i + 1]);
}

__device__ __forceinline__ void await_turn(int side) { asm volatile("bar.sync %0, 256;" ::"r"(1 + side) : "memory"); }
__device__ __forceinline__ void pass_turn(int side) { asm volatile("bar.arrive %0, 256;" ::"r"(2 - side) : "memory"); }

// Run one warpgroup's half of a job. Each block's softmax overlaps with the output of the block before.
template <typename Job>
__device__ __forceinline__ void consume(QueryQueue& query_queue, CacheQueue& queue, const Job& job, int warp, float scale, const Tensors& tensors) {
  const int side = warp / 4, lane = threadIdx.x % 32, top_row = warp * 16 + lane / 4;
  Softmax softmax{scale, {job.length_of(top_row), job.length_of(top_row + 8)}};
  float acc[HEAD_DIM / 2] = {}, scores[BLOCK_N / 2];
  u32 weights[BLOCK_N / 16][4];

  const int query_stage = query_queue.await_full();
  const u32 queries = shared_address(query_queue.tiles[query_stage].panels[0][64 * side]);
  int next_stage = queue.await_full();
  start_scores(scores, queries, shared_address(queue.tiles + next_stage));
  wgmma_wait<0>();
  pin(scores);
  queue.release(next_stage);
  softmax.update(scores, job, job.first_block());
  round_weights(scores, weights);
  next_stage = queue.await_full();
#pragma unroll 1
  for (int block = job.first_block() + 1; block < job.end_block(); block++) {
    const int key_stage = next_stage, value_stage = queue.await_full();
    pin(acc);
    await_turn(side);
    start_scores(scores, queries, shared_address(queue.tiles + key_stage));
    start_output(acc, weights, shared_address(queue.tiles + value_stage));
    pass_turn(side);
    wgmma_wait<1>();
    pin(scores);
    queue.release(key_stage);
    softmax.update(scores, job, block);
    pin(scores);
    next_stage = queue.await_full();  // its loop keeps ptxas from moving the next wait ahead of the softmax
    wgmma_wait<0>();
    pin(acc);
    pin(scores);
    queue.release(value_stage);
#pragma unroll
    for (int i = 0; i < HEAD_DIM / 2; i++) acc[i] *= softmax.rescales[i / 2 % 2];
    round_weights(scores, weights);
  }
  query_queue.release(query_stage);
  pin(acc);
  start_output(acc, weights, shared_address(queue.tiles + next_stage));
  wgmma_wait<0>();
  pin(acc);
  queue.release(next_stage);

#pragma unroll
  for (int row = 0; row < 2; row++) {
    float sum = softmax.sums[row] + __shfl_xor_sync(~0u, softmax.sums[row], 1);
    sum += __shfl_xor_sync(~0u, sum, 2);
    const float inverse = __fdividef(1, sum);
    const size_t head = job.output_head(job.has(top_row + 8 * row) ? top_row + 8 * row : 0);
    if (tensors.lse && job.has(top_row + 8 * row) && lane % 4 == 0) tensors.lse[head] = softmax.maxima[row] + __log2f(sum);
    u32* target = tensors.out + head * (HEAD_DIM / 2) + lane % 4;
#pragma unroll
    for (int i = 0; i < HEAD_DIM / 2; i += 4)
      if (job.has(top_row + 8 * row)) target[i] = round_to_bf16x2(acc[i + 2 * row] * inverse, acc[i + 2 * row + 1] * inverse);
  }
}

// Run this thread block's jobs. `find_job(round, job)` returns false when none is left.
// `scale_bits` are those of a float, which includes the change to base 2.
template <typename Job, typename FindJob>
__device__ __forceinline__ void attend(const Tensors& tensors, int scale_bits, FindJob find_job) {
  extern __shared__ __align__(1024) unsigned char memory[];
  Shared& shared = *(Shared*)memory;
  QueryQueue query_queue{shared.queries, shared_address(shared.query_barriers)};
  CacheQueue queue{shared.stages, shared_address(shared.barriers)};
  query_queue.init();
  queue.init();
  __syncthreads();
  pdl_wait();

  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  Job job;
  if (warp >= WARPS) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(PRODUCER_REGISTERS));
    for (int round = 0; find_job(round, job); round++) produce(query_queue, queue, job, tensors);
    asm volatile("cp.async.wait_all;" ::: "memory");
    return;
  }
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(CONSUMER_REGISTERS));
  if (warp / 4) pass_turn(1);
  for (int round = 0; find_job(round, job); round++) consume(query_queue, queue, job, warp, __int_as_float(scale_bits), tensors);
  if (warp / 4 == 0) await_turn(0);  // takes up the last turn that was passed
}
