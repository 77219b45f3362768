// The product of NVFP4 weights, in Humming's layout, with one bf16 row, optionally with silu_and_mul.
//
// A cluster of thread blocks owns 64 output columns of one row. Each block streams its weights through a ring
// in shared memory, which it fills before the previous kernel has ended wherever it can.
// SPLITS warps take turns along K, 64 at a time, and their sums are added in order. So one split gives the
// bits of grouped_gemm, and two give those of Humming's tiles of 128.
// K_STEPS, STAGES, SPLITS, PARTS (of 16 columns, for each warp), SLICES (blocks that divide K), GATED and
// OF_EXPERTS are defined by the caller.

#include "nvfp4.cuh"

constexpr int SIDES = GATED ? 2 : 1, CLUSTER = SIDES * SLICES;
constexpr int THREADS = 32 * SPLITS * 4 / PARTS, STAGE_STEPS = 16, TURN_STEPS = 4;
constexpr int SLICE_STAGES = (K_STEPS + SLICES * STAGE_STEPS - 1) / (SLICES * STAGE_STEPS), SLICE_STEPS = SLICE_STAGES * STAGE_STEPS;
constexpr int DEPTH = SLICE_STAGES < STAGES ? SLICE_STAGES : STAGES;
constexpr int INPUT_PASSES = (2 * SLICE_STEPS + THREADS - 1) / THREADS;

struct Stage { uint4 codes[STAGE_STEPS][32], scales[STAGE_STEPS][4]; };

struct Shared {
  Stage stages[DEPTH];
  u32 inputs[SLICE_STEPS][4][2];        // each lane's two words lie together
  float sums[SIDES][SLICES * SPLITS][64];  // only those of the cluster's first block are used
};
extern "C" __device__ const int shared_bytes = sizeof(Shared);

struct Weights {
  const uint4 *codes, *scales;  // at this block's tile
  int code_stride, scale_stride, first_step;
};

// Start to copy the slice's stage `index` into the ring. Steps past the end become zeros.
__device__ __forceinline__ void fetch(Shared& shared, const Weights& weights, int index) {
  Stage& stage = shared.stages[index % DEPTH];
  auto copy = [&](uint4* target, const uint4* source, int stride, int stage_step) {
    const int step = weights.first_step + index * STAGE_STEPS + stage_step;
    copy_16_once_or_zero(shared_address(target), source + (size_t)min(step, K_STEPS - 1) * stride, step < K_STEPS);
  };
  if (index < SLICE_STAGES) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int pass = 0; pass < STAGE_STEPS * 32 / THREADS; pass++) {
      const int step = pass * (THREADS / 32) + threadIdx.x / 32;
      copy(&stage.codes[step][lane], weights.codes + lane, weights.code_stride, step);
    }
    if (threadIdx.x < STAGE_STEPS * 4)
      copy(&stage.scales[threadIdx.x / 4][lane % 4], weights.scales + lane % 4, weights.scale_stride, threadIdx.x / 4);
  }
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Add this warp's share of a stage to its sums.
__device__ __forceinline__ void multiply(const Shared& shared, int index, int split, int first_part, float (&acc)[PARTS][4]) {
  struct alignas(4 * PARTS) Codes { u32 words[PARTS]; };
  struct alignas(2 * PARTS) Scales { unsigned short pairs[PARTS]; };
  const Stage& stage = shared.stages[index % DEPTH];
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int turn = 0; turn < STAGE_STEPS / SPLITS; turn++) {
    const int step = (turn / TURN_STEPS * SPLITS + split) * TURN_STEPS + turn % TURN_STEPS;
    const Codes codes = *(const Codes*)((const u32*)&stage.codes[step][lane] + first_part);
    const Scales scales = *(const Scales*)((const unsigned short*)stage.scales[step] + lane / 4 * 4 + first_part);
    const uint2 input = *(const uint2*)shared.inputs[index * STAGE_STEPS + step][lane % 4];
#pragma unroll
    for (int part = 0; part < PARTS; part++) {
      u32 operand[4];
      decode<OF_EXPERTS>(codes.words[part], scales.pairs[part], 0, operand);
      mma(acc[part], operand, input.x, input.y);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
#if GATED || SLICES > 1
__cluster_dims__(CLUSTER, 1, 1)
#endif
gemv(const uint4* inputs,          // [rows, K] bf16
     const uint4* codes,           // [experts, code_steps, code_tiles, 32 lanes]
     const uint4* scales,          // [experts, scale_steps, scale_tiles, 4]
     const float* global_scale,    // [experts]
     const float* relative_scales, // [experts, 2], if gated
     unsigned short* out,          // [pairs, out_features] bf16
     const int* experts,           // each pair's expert, or null for a dense matrix
     int waits_for_experts, int pairs_per_input, int out_features, int code_steps, int code_tiles, int scale_steps, int scale_tiles) {
  extern __shared__ __align__(16) unsigned char memory[];
  Shared& shared = *(Shared*)memory;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, pair = blockIdx.y;
  const int rank = blockIdx.x % CLUSTER, side = rank / SLICES, slice = rank % SLICES;
  const int first_column = blockIdx.x / CLUSTER * 64, tile = (side * out_features + first_column) / 64;
  if (CLUSTER > 1) asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");

  uint4 row[INPUT_PASSES];
  auto await_row = [&] {
    pdl_wait();
#pragma unroll
    for (int pass = 0; pass < INPUT_PASSES; pass++) {
      const int chunk = 2 * slice * SLICE_STEPS + pass * THREADS + threadIdx.x;
      row[pass] = chunk < 2 * K_STEPS ? __ldcg(inputs + (size_t)(pair / pairs_per_input) * 2 * K_STEPS + chunk) : uint4{};
    }
  };
  if (waits_for_experts) await_row();  // so that the row does not queue behind the weights
  const int expert = OF_EXPERTS ? __ldcg(experts + pair) : 0;
  const Weights weights{codes + ((size_t)expert * code_steps * code_tiles + tile) * 32,
                        scales + ((size_t)expert * scale_steps * scale_tiles + tile) * 4,
                        code_tiles * 32, scale_tiles * 4, slice * SLICE_STEPS};
#pragma unroll
  for (int index = 0; index < DEPTH; index++) fetch(shared, weights, index);
  float final_scales[SIDES];
#pragma unroll
  for (int each = 0; each < SIDES; each++)
    final_scales[each] = __ldcg(global_scale + expert) * DECODE_CORRECTION * (GATED ? __ldcg(relative_scales + 2 * expert + each) : 1.0f);
  if (!waits_for_experts) await_row();
#pragma unroll
  for (int pass = 0; pass < INPUT_PASSES; pass++) {
    const int chunk = pass * THREADS + threadIdx.x;
    const u32 words[4] = {row[pass].x, row[pass].y, row[pass].z, row[pass].w};
#pragma unroll
    for (int word = 0; word < 4; word++)
      if (chunk < 2 * SLICE_STEPS) shared.inputs[chunk / 2][word][chunk % 2] = words[word];
  }

  const int split = warp / (4 / PARTS), first_part = warp % (4 / PARTS) * PARTS;
  float acc[PARTS][4] = {};
#pragma unroll 1
  for (int index = 0; index < SLICE_STAGES; index++) {
    asm volatile("cp.async.wait_group %0;" ::"n"(DEPTH - 1) : "memory");
    __syncthreads();
    multiply(shared, index, split, first_part, acc);
    if (index + DEPTH < SLICE_STAGES) __syncthreads();
    fetch(shared, weights, index + DEPTH);
  }

  if (CLUSTER > 1) asm volatile("barrier.cluster.wait;" ::: "memory");  // the first block has started
#pragma unroll
  for (int part = 0; part < PARTS; part++) {
    float* sums = &shared.sums[side][slice * SPLITS + split][(first_part + part) * 16 + lane / 4];
    if (lane % 4 == 0) store_in_first_block<CLUSTER>(sums, acc[part][0]);
    if (lane % 4 == 1) store_in_first_block<CLUSTER>(sums + 8, acc[part][2]);
  }
  synchronize_cluster<CLUSTER>();

  const int column = first_column + threadIdx.x;
  if (rank || threadIdx.x >= 64 || column >= out_features) return;
  u32 rounded[SIDES];
#pragma unroll
  for (int each = 0; each < SIDES; each++) {
    float total = 0;
#pragma unroll
    for (int source = 0; source < SLICES * SPLITS; source++) total += shared.sums[each][source][threadIdx.x];
    rounded[each] = round_to_bf16x2(total * final_scales[each], 0);
  }
  out[(size_t)pair * out_features + column] = GATED ? silu_and_mul(rounded[0], rounded[SIDES - 1]) : rounded[0];
}
