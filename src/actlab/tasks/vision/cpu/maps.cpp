// Max-pooling of maps (images, side, side, channels) with its gradient, and the moves of augment.py.
VECTOR(signed char, Bytes);

// `winners`, if wanted, says which of the four it was. As in PyTorch, that is the first of equals, or a NaN.
extern "C" int pool(const float* x, float* y, char* winners, long images, long side, long channels) {
  const long half = side / 2, line = side * channels;
  return parallel(images * half, [=](long row) {
    const float* from = x + (row / half * side + row % half * 2) * line;
    for (long pixel = row * half; pixel < (row + 1) * half; pixel++, from += 2 * channels)
      for (long c = 0; c < channels; c += LANES) {
        Floats best = load(from + c);
        Ints winner = {};
        UNROLLED for (int i = 1; i < 4; i++) {
          const Floats value = load(from + i / 2 * line + i % 2 * channels + c);
          const Ints wins = (value > best) | (value != value);
          best = wins ? value : best, winner = wins ? Ints{} + i : winner;
        }
        store(y + pixel * channels + c, best);
        const Bytes bytes = __builtin_convertvector(__builtin_convertvector(winner, Shorts), Bytes);
        if (winners) __builtin_memcpy(winners + pixel * channels + c, &bytes, LANES);
      }
  });
}

// An odd last row and column of `dx` are left as they are.
extern "C" int unpool(float* dx, const float* dy, const char* winners, long images, long side, long channels) {
  const long half = side / 2, line = side * channels;
  return parallel(images * half, [=](long row) {
    float* to = dx + (row / half * side + row % half * 2) * line;
    for (long pixel = row * half; pixel < (row + 1) * half; pixel++, to += 2 * channels)
      for (long c = 0; c < channels; c += LANES) {
        Bytes bytes;
        __builtin_memcpy(&bytes, winners + pixel * channels + c, LANES);
        const Bits winner = extend(__builtin_convertvector(bytes, Shorts));
        const Floats gradient = load(dy + pixel * channels + c);
        UNROLLED for (unsigned i = 0; i < 4; i++)
          store(to + i / 2 * line + i % 2 * channels + c, winner == i ? gradient : Floats{});
      }
  });
}

// `levels` (256, 3) has what each byte of each colour becomes.
extern "C" int move(
  const unsigned char* pixels, const long* moves, const float* levels, float* images, long count, long side
) {
  return parallel(count, [=](long n) {
    auto reflected = [=](long place) { return side - 1 - __builtin_labs(side - 1 - __builtin_labs(place)); };
    const long down = moves[3 * n], right = moves[3 * n + 1], mirrored = moves[3 * n + 2];
    float* to = images + n * side * side * 3;
    for (long y = 0; y < side; y++) for (long x = 0; x < side; x++) {
      const long pixel = (n * side + reflected(y + down)) * side + reflected((mirrored ? side - 1 - x : x) + right);
      UNROLLED for (int c = 0; c < 3; c++) *to++ = levels[pixels[3 * pixel + c] * 3 + c];
    }
  });
}
