// A grouped GEMM: each expert's NVFP4 weights times the rows routed to it, optionally with silu_and_mul.
//
// Each SM runs one persistent thread block. A producer warpgroup fills a ring of stages, each 64 along K, and
// two consumer warpgroups decode the weights into the register operand of wgmma. The rows are its other
// operand, whose width is chosen for each expert, so that few rows are padding.
// Below, a block is up to MAX_ROWS of one expert's rows, and a job is one block times one tile of columns.
// EXPERTS and GATED are defined by the caller.

#include "nvfp4.cuh"
#include "wgmma.cuh"

constexpr int WARPS = 8, SIDES = GATED ? 2 : 1;  // if gated, even warps take gate columns and odd ones up columns
constexpr int PARTS = 4, WARP_COLUMNS = 16 * PARTS, COLUMNS = WARPS * WARP_COLUMNS, SIDE_COLUMNS = COLUMNS / SIDES;
constexpr int MAX_ROWS = 96, ROW_STEP = 8;  // 192 registers are accumulators
constexpr int PRODUCER_REGISTERS = 24, CONSUMER_REGISTERS = 240;
constexpr int STAGES = EXPERTS <= 256 ? 6 : 5, STAGE_STEPS = 4, BATCH = 2;
constexpr int OUT_ROWS = 32, OUT_PITCH = 2 * WARP_COLUMNS + 16;  // padded against bank conflicts

struct alignas(1024) Stage {
  unsigned char inputs[MAX_ROWS][128], codes[STAGE_STEPS][COLUMNS * 8], scales[STAGE_STEPS][COLUMNS];
};

struct Shared {
  Stage stages[STAGES];
  unsigned char out[WARPS][OUT_ROWS * OUT_PITCH];
  struct { int pairs[MAX_ROWS]; float scale, relative_scale, unused[2]; } warps[WARPS];
  int2 workloads[EXPERTS];  // an expert's blocks, and a key that orders experts by the rows in a block
  int counts[EXPERTS], first_block[EXPERTS];
  unsigned long long full[STAGES], empty[STAGES];
};
extern "C" __device__ const int shared_bytes = sizeof(Shared);

struct Problem {
  const char *inputs, *codes, *scales;
  const float *global_scale, *relative_scales;
  unsigned short* out;
  const int *pairs, *counts;  // [experts, capacity] and [experts]
  int capacity, pairs_per_input, out_features, k_steps, code_steps, code_tiles, scale_steps, scale_tiles;
};

struct Job { int expert, first_row, rows, column; bool is_only_block; };

// Number the blocks from the widest down. find_job deals them out back and forth, which balances the SMs' loads.
__device__ __forceinline__ void assign_blocks(Shared& shared, const Problem& problem) {
  for (int expert = threadIdx.x; expert < EXPERTS; expert += blockDim.x) {
    const int count = __ldcg(problem.counts + expert), blocks = (count + MAX_ROWS - 1) / MAX_ROWS;
    const int rows = blocks ? (count + ROW_STEP * blocks - 1) / (ROW_STEP * blocks) * ROW_STEP : 0;
    shared.counts[expert] = count;
    shared.workloads[expert] = make_int2(blocks, rows << 16 | (0xFFFF - expert));
  }
  __syncthreads();
  for (int expert = threadIdx.x; expert < EXPERTS; expert += blockDim.x) {
    const int key = shared.workloads[expert].y;
    int blocks_before = 0;
#pragma unroll 16
    for (int other = 0; other < EXPERTS; other++) blocks_before += shared.workloads[other].y > key ? shared.workloads[other].x : 0;
    shared.first_block[expert] = blocks_before;
  }
  __syncthreads();
}

// Find this thread block's job for `round`. Return false if none is left.
__device__ __forceinline__ bool find_job(const Shared& shared, const Problem& problem, int round, Job& job) {
  const int job_index = round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
  const int column_tiles = (problem.out_features + SIDE_COLUMNS - 1) / SIDE_COLUMNS, block = job_index / column_tiles;
  int lane_expert = -1;
  for (int expert = threadIdx.x % 32; expert < EXPERTS; expert += 32)
    if ((u32)(block - shared.first_block[expert]) < (u32)shared.workloads[expert].x) lane_expert = expert;
  job.expert = __reduce_max_sync(~0u, lane_expert);
  if (job.expert < 0) return false;
  const int rows = shared.workloads[job.expert].y >> 16;
  job.first_row = (block - shared.first_block[job.expert]) * rows;
  job.rows = __shfl_sync(~0u, min(rows, shared.counts[job.expert] - job.first_row), 0);
  job.column = job_index % column_tiles * SIDE_COLUMNS;
  job.is_only_block = shared.workloads[job.expert].x == 1;
  return true;
}

// Copy one stage of a job's weights. Each of the producer's warps takes one step.
__device__ __forceinline__ void copy_weights(Shared& shared, const Problem& problem, const Job& job, int first_step, int stage_index) {
  const int warp_step = __shfl_sync(~0u, threadIdx.x % 128 / 32, 0);
  if (threadIdx.x % 32) return;
  Stage& stage = shared.stages[stage_index];
  const u32 full = shared_address(&shared.full[stage_index]);
  const int step = min(first_step + warp_step, problem.k_steps - 1);  // past the end, any finite weights do
  const int tiles = min(SIDE_COLUMNS, problem.out_features - job.column + 63) / 64;
  // Weights that only one block reads should not push the rows out of the L2 cache.
  const unsigned long long policy = job.is_only_block ? EVICT_FIRST : EVICT_NORMAL;
  barrier_arrive_expecting(full, SIDES * tiles * (512 + 64));
#pragma unroll
  for (int side = 0; side < SIDES; side++) {
    const int tile = (side * problem.out_features + job.column) / 64;
    copy_bulk(shared_address(&stage.codes[warp_step][side * SIDE_COLUMNS * 8]),
              problem.codes + (size_t)((job.expert * problem.code_steps + step) * problem.code_tiles + tile) * 512,
              tiles * 512, full, policy);
    copy_bulk(shared_address(&stage.scales[warp_step][side * SIDE_COLUMNS]),
              problem.scales + (size_t)((job.expert * problem.scale_steps + step) * problem.scale_tiles + tile) * 64,
              tiles * 64, full, policy);
  }
}

// Copy a job's weights and input rows into the ring, one stage at a time. The `first` job finds the ring empty,
// and fills it with weights before it waits for the kernel that writes the rows.
__device__ __forceinline__ void produce(Shared& shared, const Problem& problem, const Job& job, bool first, Ring<STAGES>& ring) {
  const int thread = threadIdx.x % 128, chunk = thread % 8, top_row = thread / 8;
  // The 8 threads of a row each keep the pair of another pass.
  const int pair = __ldcg(problem.pairs + job.expert * problem.capacity + job.first_row + min(top_row + 16 * chunk, job.rows - 1));
  const int early_steps = first ? min(STAGES * STAGE_STEPS, problem.k_steps) : 0;
  for (int step = 0; step < early_steps; step += STAGE_STEPS) copy_weights(shared, problem, job, step, step / STAGE_STEPS);
  const u32 kept_start = pair / problem.pairs_per_input * problem.k_steps * 2;  // in chunks of 16 bytes
  if (first) pdl_wait();

  for (int first_step = 0; first_step < problem.k_steps; first_step += STAGE_STEPS, ring.advance()) {
    barrier_wait(shared_address(&shared.empty[ring.stage]), ring.parity ^ 1);
    if (first_step >= early_steps) copy_weights(shared, problem, job, first_step, ring.stage);
    const bool in_bounds = first_step * 2 + chunk < problem.k_steps * 2;
    const u32 target = shared_address(&shared.stages[ring.stage].inputs[top_row][(chunk ^ top_row % 8) * 16]);
#pragma unroll
    for (int pass = 0; pass < MAX_ROWS / 16; pass++) {
      const u32 input_start = __shfl_sync(~0u, kept_start, pass, 8);
      if (top_row + 16 * pass < job.rows)
        copy_16_or_zero(target + pass * 16 * 128, problem.inputs + (size_t)(input_start + (in_bounds ? first_step * 2 + chunk : 0)) * 16, in_bounds);
    }
    barrier_arrive_after_copies(shared_address(&shared.full[ring.stage]));
  }
}

__device__ __forceinline__ void synchronize_sides(int warp) {
  if (GATED) asm volatile("bar.sync %0, 64;" ::"r"(1 + warp / 2) : "memory");
  else __syncwarp();
}

// Copy ROWS rows from a warp's buffer in shared memory to `out`. If gated, combine them with its partner's.
// All are read first, padding too, so that no store waits for a load of its own.
template <int ROWS>
__device__ __forceinline__ void write_rows(Shared& shared, const Problem& problem, const Job& job, int warp, int first_row) {
  constexpr int CHUNKS = WARP_COLUMNS / 8, WARP_ROWS = 32 / CHUNKS, PASS_ROWS = SIDES * WARP_ROWS, PASSES = ROWS / PASS_ROWS;
  const int lane = threadIdx.x % 32, column = job.column + warp / SIDES * WARP_COLUMNS + lane % CHUNKS * 8;
  const int top_row = lane / CHUNKS + warp % SIDES * WARP_ROWS, rows_left = column < problem.out_features ? job.rows - first_row - top_row : 0;
  uint4 values[PASSES], ups[PASSES];
  u32 pairs[PASSES];
  synchronize_sides(warp);
#pragma unroll
  for (int pass = 0; pass < PASSES; pass++) {
    const int row = top_row + pass * PASS_ROWS, offset = row * OUT_PITCH + lane % CHUNKS * 16;
    values[pass] = *(const uint4*)&shared.out[warp - warp % SIDES][offset];
    if (GATED) ups[pass] = *(const uint4*)&shared.out[warp | 1][offset];
    pairs[pass] = shared.warps[warp].pairs[first_row + row];
  }
  synchronize_sides(warp);
#pragma unroll
  for (int pass = 0; pass < PASSES; pass++) {
    const uint4 gate = values[pass], up = ups[pass];
    if (GATED) values[pass] = {silu_and_mul(gate.x, up.x), silu_and_mul(gate.y, up.y), silu_and_mul(gate.z, up.z), silu_and_mul(gate.w, up.w)};
    store_16_if(pass * PASS_ROWS < rows_left, problem.out + column + (size_t)pairs[pass] * (u32)problem.out_features, values[pass]);
  }
}

struct Words { u32 codes[PARTS], scales[PARTS / 2]; };

// Read this lane's weights of one step, in one of the stage's tiles of 64 columns.
__device__ __forceinline__ Words read_words(const Stage& stage, int step, int tile) {
  const int lane = threadIdx.x % 32;
  const uint4 codes = *(const uint4*)&stage.codes[step][tile * 512 + lane * 16];
  const uint2 scales = *(const uint2*)&stage.scales[step][tile * 64 + lane / 4 * 8];
  return {{codes.x, codes.y, codes.z, codes.w}, {scales.x, scales.y}};
}

// Run a job's MMAs at the smallest width ROWS that holds its rows, and write the result.
template <int ROWS>
__device__ __forceinline__ void consume(Shared& shared, const Problem& problem, const Job& job, int warp, Ring<STAGES>& ring) {
  if constexpr (ROWS > ROW_STEP) {
    if (job.rows <= ROWS - ROW_STEP) return consume<ROWS - ROW_STEP>(shared, problem, job, warp, ring);
  }
  const int lane = threadIdx.x % 32, tile = warp % SIDES * (WARPS / SIDES) + warp / SIDES;
  constexpr int READING_BATCH = ROWS < MAX_ROWS ? 0 : PARTS - BATCH;  // as early as there are registers for
  float acc[PARTS][ROWS / 2] = {};

  for (int first_step = 0; first_step < problem.k_steps; first_step += STAGE_STEPS, ring.advance()) {
    const Stage& stage = shared.stages[ring.stage];
    barrier_wait(shared_address(&shared.full[ring.stage]), ring.parity);
    const unsigned long long inputs = swizzled_descriptor(shared_address(stage.inputs));
    Words next = read_words(stage, 0, tile);
#pragma unroll
    for (int step = 0; step < STAGE_STEPS; step++) {
      const Words words = next;
#pragma unroll
      for (int batch = 0; batch < PARTS; batch += BATCH) {  // one batch is decoded while the last is multiplied
        u32 operands[BATCH][4];
#pragma unroll
        for (int i = 0; i < BATCH; i++) decode<true>(words.codes[batch + i], words.scales[(batch + i) / 2], batch + i, operands[i]);
        if (batch == READING_BATCH && step + 1 < STAGE_STEPS) next = read_words(stage, step + 1, tile);
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < BATCH; i++) wgmma(acc[batch + i], operands[i], inputs + 2 * step);
        wgmma_commit();
        wgmma_wait<1>();
      }
    }
    wgmma_wait<0>();  // with work in flight across iterations, ptxas serializes every wgmma
    barrier_arrive_if(lane == 0, shared_address(&shared.empty[ring.stage]));
  }
#pragma unroll
  for (int part = 0; part < PARTS; part++) pin(acc[part]);

  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncwarp();
  const float scale = shared.warps[warp].scale * DECODE_CORRECTION * (GATED ? shared.warps[warp].relative_scale : 1.0f);
  const u32 out_address = shared_address(&shared.out[warp][lane % 8 * OUT_PITCH + lane / 8 * 16]);
#pragma unroll
  for (int row = 0; row < ROWS; row += 8) {
    auto rounded = [&](int part, int half) {
      return round_to_bf16x2(acc[part][row / 2 + 2 * half] * scale, acc[part][row / 2 + 2 * half + 1] * scale);
    };
#pragma unroll
    for (int part = 0; part < PARTS; part += 2)
      store_transposed(out_address + row % OUT_ROWS * OUT_PITCH + part * 32,
                       rounded(part, 0), rounded(part, 1), rounded(part + 1, 0), rounded(part + 1, 1));
    if ((row + 8) % OUT_ROWS == 0) write_rows<OUT_ROWS>(shared, problem, job, warp, row + 8 - OUT_ROWS);
  }
  if constexpr (ROWS % OUT_ROWS) write_rows<ROWS % OUT_ROWS>(shared, problem, job, warp, ROWS - ROWS % OUT_ROWS);
}

extern "C" __global__ void __launch_bounds__(32 * WARPS + 128, 1) grouped_gemm(
    const char* inputs, const char* codes, const char* scales, const float* global_scale, const float* relative_scales,
    unsigned short* out, const int* pairs, const int* counts, int waits_for_routing, int capacity, int pairs_per_input,
    int out_features, int k_steps, int code_steps, int code_tiles, int scale_steps, int scale_tiles) {
  extern __shared__ __align__(1024) unsigned char memory[];
  Shared& shared = *(Shared*)memory;
  const Problem problem{inputs, codes, scales, global_scale, relative_scales, out, pairs, counts, capacity, pairs_per_input,
                        out_features, k_steps, code_steps, code_tiles, scale_steps, scale_tiles};
  if (threadIdx.x < STAGES) {
    barrier_init(shared_address(&shared.full[threadIdx.x]), 128 + STAGE_STEPS);
    barrier_init(shared_address(&shared.empty[threadIdx.x]), WARPS);
    asm volatile("fence.proxy.async;" ::: "memory");
  }
  if (waits_for_routing) pdl_wait();
  assign_blocks(shared, problem);

  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  Ring<STAGES> ring;
  Job job;
  if (warp >= WARPS) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(PRODUCER_REGISTERS));
    for (int round = 0; find_job(shared, problem, round, job); round++) produce(shared, problem, job, round == 0, ring);
    asm volatile("cp.async.wait_all;" ::: "memory");
    return;
  }
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(CONSUMER_REGISTERS));
  pdl_wait();
  for (int round = 0; find_job(shared, problem, round, job); round++) {
    // What only the end of the job needs is fetched now, and waits in shared memory instead of registers.
#pragma unroll
    for (int row = 0; row < MAX_ROWS; row += 32)  // if lanes could leave this early, ptxas would give up its uniform registers
      copy_4(shared_address(&shared.warps[warp].pairs[row + lane]), pairs + job.expert * capacity + job.first_row + min(row + lane, job.rows - 1));
    if (lane == 0) copy_4(shared_address(&shared.warps[warp].scale), global_scale + job.expert);
    if (GATED && lane == 1) copy_4(shared_address(&shared.warps[warp].relative_scale), relative_scales + 2 * job.expert + warp % 2);
    consume<MAX_ROWS>(shared, problem, job, warp, ring);
  }
}
