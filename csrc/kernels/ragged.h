// out = softmax(scale * q . k) @ v inside each group of rows. Queries are [queries, H, E], keys and values [keys, H,
// E]. A task is one head of one group, whose keys are gathered into scratch.
#pragma once

#include "../kernels.h"
#include "matrix.h"
#include "parallel.h"
#include "softmax.h"

namespace statm::STATM_ISA {

template <class T>
class RaggedWorker {
 public:
  RaggedWorker(const Ragged& args, Arena& arena, bool backward_pass) : args_(args), pitch_(padded(args.head_dim)) {
    key_numbers_ = arena.take<Index>(args.max_keys);
    row_keys_ = arena.take<std::uint32_t>(kTile);
    for (float** each : {&transposed_, &rows_}) {
      *each = arena.take(kTile, pitch_);
    }
    for (float** each : {&keys_, &values_}) {
      *each = arena.take(args.max_keys, pitch_);
    }
    for (float** each : {&grad_keys_, &grad_values_}) {
      *each = arena.take(backward_pass ? args.max_keys : 0, pitch_);
    }
    for (float** each : {&weights_, &grad_weights_}) {
      *each = arena.take(args.max_keys, kTile);
    }
  }

  void forward(Index group, Index head) {
    for_tiles(group, head, [&](const Softmax& softmax) {
      softmax.forward();
      sum_over_keys(args_.out, weights_, values_);
    });
  }

  void backward(Index group, Index head) {
    const Index first = args_.k_offsets[group];
    const Index count = args_.k_offsets[group + 1] - first;
    for (float* each : {grad_keys_, grad_values_}) {
      clear(each, count * pitch_);
    }
    for_tiles(group, head, [&](const Softmax& softmax) {
      dot_each_query(grad_weights_, values_, args_.grad_output);
      softmax.backward(grad_weights_);
      sum_over_keys(args_.grad_q, grad_weights_, keys_);
      sum_over_queries(grad_keys_, grad_weights_, args_.q);
      sum_over_queries(grad_values_, weights_, args_.grad_output);
    });
    for (Index key = 0; key < count; ++key) {
      unpack_row(row(args_.grad_k, first + key), grad_keys_ + key * pitch_, args_.head_dim);
      unpack_row(row(args_.grad_v, first + key), grad_values_ + key * pitch_, args_.head_dim);
    }
  }

 private:
  static constexpr Index kTile = 64;  // queries

  T* row(const Tensor& tensor, Index index) const {
    return static_cast<T*>(tensor.data) + index * tensor.stride[0] + head_ * tensor.stride[1];
  }

  // Gathers the group's keys and values, then calls `run(softmax)` on the scores of each tile of queries.
  template <class Run>
  void for_tiles(Index group, Index head, Run run) {
    head_ = head;
    key_count_ = args_.k_offsets[group + 1] - args_.k_offsets[group];
    for (Index key = 0; key < key_count_; ++key) {
      key_numbers_[key] = args_.k_offsets[group] + key;
      pack_row(keys_ + key * pitch_, row(args_.k, key_numbers_[key]), args_.head_dim);
      pack_row(values_ + key * pitch_, row(args_.v, key_numbers_[key]), args_.head_dim);
    }
    for (query_ = args_.q_offsets[group]; query_ < args_.q_offsets[group + 1]; query_ += kTile) {
      tile_ = smaller(kTile, args_.q_offsets[group + 1] - query_);
      lanes_ = padded(tile_);
      for (Index i = 0; args_.dropout.active && i < lanes_; ++i) {
        row_keys_[i] = dropout_row_key(args_.dropout, (query_ + i) * args_.heads + head);
      }
      dot_each_query(weights_, keys_, args_.q);
      run(Softmax{.weights = weights_,
                  .keys = key_count_,
                  .queries = lanes_,
                  .scale = args_.scale,
                  .dropout = args_.dropout,
                  .row_keys = row_keys_,
                  .key_numbers = key_numbers_,
                  .branch = 0});
    }
  }

  // out[key, query] = entries[key] . queries[query]
  void dot_each_query(float* out, const float* entries, const Tensor& queries) {
    if (2 * tile_ > kLanes) {
      pack_transposed(transposed_, row(queries, query_), queries.stride[0], tile_, args_.head_dim);
      return SmallMatmul{.out = out,
                         .out_pitch = lanes_,
                         .left = {.data = entries, .row_stride = pitch_, .inner_stride = 1},
                         .right = transposed_,
                         .right_pitch = lanes_,
                         .rows = key_count_,
                         .inner = args_.head_dim,
                         .columns = lanes_}
          .compute();
    }
    // Most lanes would be padding, so these dot products run along the rows.
    clear(out, key_count_ * lanes_);
    for (Index i = 0; i < tile_; ++i) {
      const T* const query = row(queries, query_ + i);
      for (Index key = 0; key < key_count_; ++key) {
        Vec sum{};
        for_vectors(args_.head_dim, [&](Index at, Index count) STATM_INLINED {
          sum = multiply_add(load(query + at, count), load(entries + key * pitch_ + at), sum);
        });
        out[key * lanes_ + i] = sum_lanes(sum);
      }
    }
  }

  // out[query] = the sum over keys of factors[key, query] * entries[key]
  void sum_over_keys(const Tensor& out, const float* factors, const float* entries) {
    SmallMatmul{.out = rows_,
                .out_pitch = pitch_,
                .left = {.data = factors, .row_stride = 1, .inner_stride = lanes_},
                .right = entries,
                .right_pitch = pitch_,
                .rows = tile_,
                .inner = key_count_,
                .columns = pitch_}
        .compute();
    for (Index i = 0; i < tile_; ++i) {
      unpack_row(row(out, query_ + i), rows_ + i * pitch_, args_.head_dim);
    }
  }

  // sums[key] += the sum over queries of factors[key, query] * queries[query]
  void sum_over_queries(float* sums, const float* factors, const Tensor& queries) {
    for (Index i = 0; i < tile_; ++i) {
      pack_row(rows_ + i * pitch_, row(queries, query_ + i), args_.head_dim);
    }
    SmallMatmul{.out = sums,
                .out_pitch = pitch_,
                .left = {.data = factors, .row_stride = lanes_, .inner_stride = 1},
                .right = rows_,
                .right_pitch = pitch_,
                .rows = key_count_,
                .inner = tile_,
                .columns = pitch_,
                .accumulate = true}
        .compute();
  }

  const Ragged& args_;
  const Index pitch_;
  Index head_ = 0;
  Index key_count_ = 0;

  // The current tile of queries.
  Index query_ = 0;  // its first
  Index tile_ = 0;   // how many
  Index lanes_ = 0;  // how many, padded

  Index* key_numbers_;                                 // [keys]: each key's row in `k`
  std::uint32_t* row_keys_;                            // [tile]: dropout's hash of each query
  float* transposed_;                                  // [E, tile]
  float* rows_;                                        // [tile, E]
  float *keys_, *values_, *grad_keys_, *grad_values_;  // [keys, E]
  float *weights_, *grad_weights_;                     // [keys, tile]
};

template <bool kBackward>
void ragged(const Ragged& args) {
  for (const Tensor* output : {kBackward ? &args.grad_q : &args.out, &args.grad_k, &args.grad_v}) {
    prefer_huge_pages(*output);
  }
  with_dtype(args.dtype, [&](auto element) {
    using Worker = RaggedWorker<decltype(element)>;
    const int threads =
        threads_for(double(args.q.shape[0]) * args.heads * args.head_dim * (args.max_keys + 4) / 4, args.threads);
    const auto make_worker = [&](Arena& arena) { return Worker(args, arena, kBackward); };
    // Head by head, so that threads get equal shares of unequal groups.
    parallel_for(args.heads * args.groups, threads, make_worker, [&](Worker& worker, Index task) {
      if (kBackward) {
        worker.backward(task % args.groups, task / args.groups);
      } else {
        worker.forward(task % args.groups, task / args.groups);
      }
    });
  });
}

}  // namespace statm::STATM_ISA
