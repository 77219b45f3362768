// The product of NVFP4 weights, as repack_gpu.py lays them out, with one bf16 row, optionally with silu_and_mul.
//
// A cluster of thread blocks owns 64 output columns of one pair. The grid's last index is the input row.
// Each block streams its weights through a ring in shared memory, which it fills before the previous kernel
// has ended wherever it can.
// SPLITS warps take turns along K, 64 at a time, and their sums are added in order. So one split gives the
// bits of grouped_gemm, and two give those of Humming's tiles of 128, unless LATE_SCALES saves work instead.
// K_STEPS, STAGES, STAGE_STEPS, SPLITS, PARTS (of 16 columns, for each warp), SLICES (blocks that divide K),
// LATE_SCALES, GATED and OF_EXPERTS are defined by the caller.

#include "nvfp4.cuh"

constexpr int SIDES = GATED ? 2 : 1, CLUSTER = SIDES * SLICES;
constexpr int THREADS = 32 * SPLITS * 4 / PARTS, TURN_STEPS = 4;
constexpr int SLICE_STAGES = (K_STEPS + SLICES * STAGE_STEPS - 1) / (SLICES * STAGE_STEPS), SLICE_STEPS = SLICE_STAGES * STAGE_STEPS;
constexpr int DEPTH = SLICE_STAGES < STAGES ? SLICE_STAGES : STAGES;
static_assert(4 * STAGE_STEPS <= THREADS, "a stage's scales are copied in one pass");
constexpr int INPUT_PASSES = (2 * SLICE_STEPS + THREADS - 1) / THREADS;
// Codes without their scales are 2^-126 of their values, so the row is made larger to keep the sums normal.
constexpr float INPUT_GAIN = LATE_SCALES ? 0x1p64f : 1.0f;
constexpr u32 INPUT_GAINS = LATE_SCALES ? 0x5F805F80u : 0x3F803F80u;  // the same, as two bf16 values

struct Stage { uint4 codes[STAGE_STEPS][32], scales[STAGE_STEPS][4]; };

struct Shared {
  Stage stages[DEPTH];
  u32 inputs[SLICE_STEPS][4][2];        // each lane's two words lie together
  float sums[SIDES][SLICES * SPLITS][64];  // only those of the cluster's first block are used
  unsigned long long sums_barrier;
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

struct alignas(4 * PARTS) Codes { u32 words[PARTS]; };
struct alignas(PARTS > 2 ? 8 : 4) Scales { u32 words[(PARTS + 1) / 2]; };

// A warp's turn: TURN_STEPS of a stage, for its parts.
struct Turn {
  const Stage& stage;
  const u32 (*inputs)[4][2];  // from the turn's first step on
  int first_step, first_part, lane;

  __device__ Codes codes(int step) const { return *(const Codes*)((const u32*)&stage.codes[first_step + step][lane] + first_part); }
  __device__ Scales scales(int step) const { return *(const Scales*)((const u32*)stage.scales[first_step + step] + lane / 4 * 2 + first_part / 2); }
  __device__ uint2 input(int step) const { return *(const uint2*)inputs[step][lane % 4]; }

  // Scale each weight. All of the MMA's 8 columns get the same sums.
  __device__ void add_products(float (&acc)[PARTS][4]) const {
#pragma unroll
    for (int step = 0; step < TURN_STEPS; step++) {
      const Codes step_codes = codes(step);
      const Scales step_scales = scales(step);
      const uint2 row = input(step);
#pragma unroll
      for (int part = 0; part < PARTS; part++) {
        u32 operand[4];
        decode<OF_EXPERTS>(step_codes.words[part], step_scales.words[part / 2], PARTS > 1 ? part : first_part, operand);
        mma(acc[part], operand, row.x, row.y);
      }
    }
  }

  // Scale each step's sums. Every step has its own two columns of the MMA, and so one of a row's four lanes.
  __device__ void add_scaled_sums(float (&acc)[PARTS][4]) const {
    const Scales own_scales = scales(lane % 4);
    const uint2 row = input(lane / 8);
    float sums[PARTS][4] = {};
#pragma unroll
    for (int step = 0; step < TURN_STEPS; step++) {
      const Codes step_codes = codes(step);
#pragma unroll
      for (int part = 0; part < PARTS; part++) {
        u32 operand[4];
        decode_codes<OF_EXPERTS>(step_codes.words[part], operand);
        mma(sums[part], operand, lane / 8 == step ? row.x : 0, lane / 8 == step ? row.y : 0);
      }
    }
#pragma unroll
    for (int part = 0; part < PARTS; part++) {
      const u32 pair = scales_of<OF_EXPERTS>(own_scales.words[part / 2], PARTS > 1 ? part : first_part);
      acc[part][0] += sums[part][0] * low_half(pair);
      acc[part][2] += sums[part][2] * high_half(pair);
    }
  }
};

// Return the warp's sum for the upper row of a part in even lanes, and for the lower row in odd ones.
__device__ __forceinline__ float row_sum(const float (&acc)[4], int lane) {
  float sum = lane % 2 ? acc[2] : acc[0];
  if (LATE_SCALES) {
    sum += __shfl_xor_sync(~0u, lane % 2 ? acc[0] : acc[2], 1);
    sum += __shfl_xor_sync(~0u, sum, 2);
  }
  return sum;
}

extern "C" __global__ void __launch_bounds__(THREADS, INPUT_PASSES > 4 ? 1 : 1024 / THREADS)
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
     int waits_for_routing, int out_features, int code_steps, int code_tiles, int scale_steps, int scale_tiles) {
  extern __shared__ __align__(16) unsigned char memory[];
  Shared& shared = *(Shared*)memory;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, pair = blockIdx.z * gridDim.y + blockIdx.y;
  const int rank = blockIdx.x % CLUSTER, side = rank / SLICES, slice = rank % SLICES;
  const int first_column = blockIdx.x / CLUSTER * 64, tile = (side * out_features + first_column) / 64;
  const u32 sums_barrier = shared_address(&shared.sums_barrier);
  if (CLUSTER > 1) {
    if (threadIdx.x == 0) {
      barrier_init(sums_barrier, 1);
      barrier_arrive_expecting(sums_barrier, sizeof(shared.sums));
      asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    __syncwarp();
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
  }

  uint4 row[INPUT_PASSES];
  auto load_row = [&] {
#pragma unroll
    for (int pass = 0; pass < INPUT_PASSES; pass++) {
      const int chunk = 2 * slice * SLICE_STEPS + pass * THREADS + threadIdx.x;
      row[pass] = chunk < 2 * K_STEPS ? __ldcg(inputs + blockIdx.z * 2 * K_STEPS + chunk) : uint4{};
    }
  };
  if (waits_for_routing) pdl_wait();
  const int expert = OF_EXPERTS ? __ldcg(experts + pair) : 0;
  if (waits_for_routing) load_row();  // so that the row does not queue behind the weights
  const Weights weights{codes + ((size_t)expert * code_steps * code_tiles + tile) * 32,
                        scales + ((size_t)expert * scale_steps * scale_tiles + tile) * 4,
                        code_tiles * 32, scale_tiles * 4, slice * SLICE_STEPS};
  const float scale = __ldcg(global_scale + expert);
  const float2 side_scales = GATED ? __ldcg((const float2*)relative_scales + expert) : float2{1, 1};
#pragma unroll
  for (int index = 0; index < DEPTH; index++) fetch(shared, weights, index);
  if (!waits_for_routing) {
    pdl_wait();
    load_row();
  }
#pragma unroll
  for (int pass = 0; pass < INPUT_PASSES; pass++) {
    const int chunk = pass * THREADS + threadIdx.x;
    const u32 words[4] = {row[pass].x, row[pass].y, row[pass].z, row[pass].w};
#pragma unroll
    for (int word = 0; word < 4; word++)
      if (chunk < 2 * SLICE_STEPS) shared.inputs[chunk / 2][word][chunk % 2] = multiply_bf16x2(words[word], INPUT_GAINS);
  }

  const int split = warp / (4 / PARTS), first_part = warp % (4 / PARTS) * PARTS;
  float acc[PARTS][4] = {};
#pragma unroll 1
  for (int index = 0; index < SLICE_STAGES; index++) {
    asm volatile("cp.async.wait_group %0;" ::"n"(DEPTH - 1) : "memory");
    __syncthreads();
#pragma unroll
    for (int round = 0; round < STAGE_STEPS / (SPLITS * TURN_STEPS); round++) {
      const int step = (round * SPLITS + split) * TURN_STEPS;
      const Turn turn{shared.stages[index % DEPTH], shared.inputs + index * STAGE_STEPS + step, step, first_part, lane};
      if (LATE_SCALES) turn.add_scaled_sums(acc);
      else turn.add_products(acc);
    }
    if (index + DEPTH < SLICE_STAGES) __syncthreads();
    fetch(shared, weights, index + DEPTH);
  }

#pragma unroll
  for (int part = 0; part < PARTS; part++) {
    float* target = &shared.sums[side][slice * SPLITS + split][(first_part + part) * 16 + lane % 2 * 8 + lane / 4];
    const float sum = row_sum(acc[part], lane);
    if (lane % 4 < 2 && CLUSTER > 1) send_to_first_block(shared_address(target), sum, sums_barrier);
    if (lane % 4 < 2 && CLUSTER == 1) *target = sum;
  }
  if (CLUSTER == 1) __syncthreads();
  if (rank || threadIdx.x >= 64) return;
  if (CLUSTER > 1) barrier_wait(sums_barrier, 0);

  const int column = first_column + threadIdx.x;
  u32 rounded[SIDES];
#pragma unroll
  for (int each = 0; each < SIDES; each++) {
    float total = 0;
#pragma unroll
    for (int source = 0; source < SLICES * SPLITS; source++) total += shared.sums[each][source][threadIdx.x];
    rounded[each] = round_to_bf16x2(total / INPUT_GAIN * (scale * DECODE_CORRECTION * (each ? side_scales.y : side_scales.x)), 0);
  }
  if (column < out_features) out[(size_t)pair * out_features + column] = GATED ? silu_and_mul(rounded[0], rounded[SIDES - 1]) : rounded[0];
}
