// Full attention inside each group. A task is one head of one group, whose keys are gathered into scratch.
#pragma once

#include "../kernels.h"
#include "matrix.h"
#include "parallel.h"
#include "softmax.h"

namespace statm::STATM_ISA {

template <class T>
class RaggedWorker {
 public:
  RaggedWorker(const Ragged& a, Arena& arena, bool training) : a_(a), pitch_(padded(a.width)) {
    numbers_ = arena.take<Index>(a.most_keys);
    row_keys_ = arena.take<std::uint32_t>(kTile);
    for (float** each : {&transposed_, &rows_}) *each = arena.take(kTile, pitch_);
    for (float** each : {&keys_, &values_}) *each = arena.take(a.most_keys, pitch_);
    for (float** each : {&d_keys_, &d_values_}) *each = arena.take(training ? a.most_keys : 0, pitch_);
    for (float** each : {&weights_, &d_weights_}) *each = arena.take(a.most_keys, kTile);
  }

  void forward(Index group, Index head) {
    for_tiles(group, head, [&](const Softmax& softmax) {
      softmax.forward();
      weigh(a_.out, weights_, values_);
    });
  }

  void backward(Index group, Index head) {
    const Index first = a_.k_offsets[group], count = a_.k_offsets[group + 1] - first;
    for (float* each : {d_keys_, d_values_}) clear(each, count * pitch_);
    for_tiles(group, head, [&](const Softmax& softmax) {
      times_each_query(d_weights_, values_, a_.out);
      softmax.backward(d_weights_);
      weigh(a_.d_q, d_weights_, keys_);
      spread(d_keys_, d_weights_, a_.q);
      spread(d_values_, weights_, a_.out);
    });
    for (Index key = 0; key < count; ++key) {
      unpack_row(row(a_.d_k, first + key), d_keys_ + key * pitch_, a_.width);
      unpack_row(row(a_.d_v, first + key), d_values_ + key * pitch_, a_.width);
    }
  }

 private:
  static constexpr Index kTile = 64;  // queries

  T* row(const Tensor& tensor, Index index) const {
    return static_cast<T*>(tensor.data) + index * tensor.stride[0] + head_ * tensor.stride[1];
  }

  template <class Run>
  void for_tiles(Index group, Index head, Run run) {
    head_ = head, count_ = a_.k_offsets[group + 1] - a_.k_offsets[group];
    for (Index key = 0; key < count_; ++key) {
      numbers_[key] = a_.k_offsets[group] + key;
      pack_row(keys_ + key * pitch_, row(a_.k, numbers_[key]), a_.width);
      pack_row(values_ + key * pitch_, row(a_.v, numbers_[key]), a_.width);
    }
    for (query_ = a_.q_offsets[group]; query_ < a_.q_offsets[group + 1]; query_ += kTile) {
      tile_ = smaller(kTile, a_.q_offsets[group + 1] - query_), lanes_ = padded(tile_);
      for (Index i = 0; a_.dropout.active && i < lanes_; ++i) row_keys_[i] = dropout_row_key(a_.dropout, (query_ + i) * a_.heads + head);
      times_each_query(weights_, keys_, a_.q);
      run(Softmax{weights_, count_, lanes_, a_.scale, a_.dropout, row_keys_, numbers_, 0});
    }
  }

  // out[key, query] = entries[key] . queries[query]
  void times_each_query(float* out, const float* entries, const Tensor& queries) {
    if (2 * tile_ > kLanes) {
      pack_transposed(transposed_, row(queries, query_), queries.stride[0], tile_, a_.width);
      return Product{out, lanes_, {entries, pitch_, 1}, transposed_, lanes_, count_, a_.width, lanes_}.compute();
    }
    // Most lanes would be padding, so these products run along the rows.
    clear(out, count_ * lanes_);
    for (Index i = 0; i < tile_; ++i) {
      const T* const query = row(queries, query_ + i);
      for (Index key = 0; key < count_; ++key) {
        Vec sum{};
        for_vectors(a_.width, [&](Index at, Index count) STATM_INLINED { sum = multiply_add(load(query + at, count), load(entries + key * pitch_ + at), sum); });
        out[key * lanes_ + i] = sum_lanes(sum);
      }
    }
  }

  // out[query] = the sum over keys of factors[key, query] * entries[key]
  void weigh(const Tensor& out, const float* factors, const float* entries) {
    Product{rows_, pitch_, {factors, 1, lanes_}, entries, pitch_, tile_, count_, pitch_}.compute();
    for (Index i = 0; i < tile_; ++i) unpack_row(row(out, query_ + i), rows_ + i * pitch_, a_.width);
  }

  // sums[key] += the sum over queries of factors[key, query] * queries[query]
  void spread(float* sums, const float* factors, const Tensor& queries) {
    for (Index i = 0; i < tile_; ++i) pack_row(rows_ + i * pitch_, row(queries, query_ + i), a_.width);
    Product{sums, pitch_, {factors, lanes_, 1}, rows_, pitch_, count_, tile_, pitch_, true}.compute();
  }

  const Ragged& a_;
  const Index pitch_;
  Index head_ = 0, count_ = 0, query_ = 0, tile_ = 0, lanes_ = 0;
  Index* numbers_;
  std::uint32_t* row_keys_;
  float *transposed_, *rows_, *keys_, *values_, *d_keys_, *d_values_, *weights_, *d_weights_;
};

template <bool kBackward>
void ragged(const Ragged& a) {
  for (const Tensor* output : {kBackward ? &a.d_q : &a.out, &a.d_k, &a.d_v}) prefer_huge_pages(*output);
  with_dtype(a.dtype, [&](auto element) {
    using Worker = RaggedWorker<decltype(element)>;
    const int threads = threads_for(double(a.q.shape[0]) * a.heads * a.width * (a.most_keys + 4) / 4, a.threads);
    const auto make_worker = [&](Arena& arena) { return Worker(a, arena, kBackward); };
    // Head by head, so that threads get equal shares of unequal groups.
    parallel_for(a.heads * a.groups, threads, make_worker, [&](Worker& worker, Index task) {
      if (kBackward) worker.backward(task % a.groups, task / a.groups);
      else worker.forward(task % a.groups, task / a.groups);
    });
  });
}

}  // namespace statm::STATM_ISA
