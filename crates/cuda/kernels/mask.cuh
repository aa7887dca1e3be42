// An attention's mask, and the list of the key tiles that a tile of queries must visit.
#pragma once
#include "threads.cuh"

// A list is its length and then the tiles in order, starting with tile 0. This bit marks those whose mask adds
// anything.
constexpr int MIXED = 1 << 30;

template <class T> DEVICE float added_by(const T* mask, i64 at) {
  if constexpr (same<T, flag>) return mask[at].bits ? 0.f : -INFINITY;
  else return get<float>(mask, at);
}
