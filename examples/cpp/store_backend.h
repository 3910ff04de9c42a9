// A minimal c10d back end, standing in for the HCCL, NCCL or gloo one that an engine holds. (torch's wheels lack the
// headers to make a gloo one from C++.) Ranks that share memory use it only to set flashcomm up.
#pragma once

#include <ATen/ATen.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

class StoreBackend : public c10d::Backend {
 public:
  StoreBackend(c10::intrusive_ptr<c10d::Store> store, int rank, int size)
      : Backend(rank, size), store_(std::move(store)) {}

  const std::string getBackendName() const override { return "store"; }

  c10::intrusive_ptr<c10d::Work> _allgather_base(at::Tensor& out, at::Tensor& in,
                                                 const c10d::AllgatherOptions& /*options*/) override {
    out.copy_(exchange(in).flatten());
    return c10::make_intrusive<Done>();
  }

  c10::intrusive_ptr<c10d::Work> alltoall_base(at::Tensor& out, at::Tensor& in, std::vector<int64_t>& /*out_sizes*/,
                                               std::vector<int64_t>& /*in_sizes*/,
                                               const c10d::AllToAllOptions& /*options*/) override {
    out.copy_(exchange(in).view({size_, size_, -1}).select(1, rank_).flatten());
    return c10::make_intrusive<Done>();
  }

 private:
  struct Done : c10d::Work {
    Done() { finish(); }
  };

  // Every rank's `mine`, stacked.
  at::Tensor exchange(const at::Tensor& mine) {
    const std::string round = std::to_string(++rounds_) + "/";
    const auto* bytes = static_cast<const uint8_t*>(mine.const_data_ptr());
    store_->set(round + std::to_string(rank_), std::vector<uint8_t>(bytes, bytes + mine.nbytes()));
    std::vector<at::Tensor> all;
    for (int rank = 0; rank < size_; ++rank) {
      std::vector<uint8_t> theirs = store_->get(round + std::to_string(rank));
      all.push_back(at::from_blob(theirs.data(), mine.sizes(), mine.options()).clone());
    }
    return at::stack(all);
  }

  c10::intrusive_ptr<c10d::Store> store_;
  int rounds_ = 0;
};
