// Walks a window over images with their channels last: pooling, and the patches that a convolution multiplies.
#include "threads.cuh"

// The pixel under a tap of the window for one pixel of the result, or -1 in the padding.
DEVICE i64 pixel_under(const Params& p, u32 position, int tap_y, int tap_x) {
  const u32 line = position / p.across, image = line / p.down;
  const int y = line % p.down * p.stride_y + tap_y * p.dilation_y - p.pad_y;
  const int x = position % p.across * p.stride_x + tap_x * p.dilation_x - p.pad_x;
  return y < 0 || y >= p.height || x < 0 || x >= p.width ? -1 : (i64(image) * p.height + y) * p.width + x;
}

#ifdef POOLING
enum Pooling { Max, Mean, PaddedMean };

KERNEL(256, 1) {
  begin();
  const u32 index = blockIdx.x * 256 + threadIdx.x;
  if (index >= p.count) return;
  float total = POOLING == Max ? -INFINITY : 0.f;
  int seen = 0;
  for (int y = 0; y < p.size_y; ++y)
    for (int x = 0; x < p.size_x; ++x) {
      const i64 pixel = pixel_under(p, index / p.channels, y, x);
      seen += pixel >= 0 || POOLING == PaddedMean;
      if (pixel < 0) continue;
      const float value = get<float>(p.image, pixel * p.channels + index % p.channels);
      total = POOLING == Max ? larger(total, value) : total + value;
    }
  put(p.out, index, POOLING == Max ? total : total / seen);
}
#else
// Writes [groups, positions, taps, channels of a group] with rows `pitch` apart. All sizes count a `Unit` of channels.
KERNEL(256, 1) {
  begin();
  const u32 index = blockIdx.x * 256 + threadIdx.x, own = p.channels / p.groups, depth = own * p.size_y * p.size_x;
  if (index >= p.count) return;
  const u32 row = index / depth, column = index % depth, tap = column / own, position = row % p.positions;
  const i64 pixel = pixel_under(p, position, tap / p.size_x, tap % p.size_x);
  Unit unit;
  if (pixel >= 0) {
    unit = ((const Unit*)p.image)[pixel * p.channels + row / p.positions * own + column % own];
  } else {
    const u32 nothing = u8(get<int>(p.zeros, position / p.positions_per_zero)) * 0x01010101u;
    const uint4 words = {nothing, nothing, nothing, nothing};
    memcpy(&unit, &words, sizeof(Unit));
  }
  ((Unit*)p.out)[i64(row) * p.pitch + column] = unit;
}
#endif
