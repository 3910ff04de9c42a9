// Spares work that repeats itself, as a decode step does, every allocation.
#pragma once

#include <ATen/core/Tensor.h>

#include <utility>
#include <vector>

namespace flashcomm::cpu {

// While a Scope lasts, `cpu::empty` on its thread returns a tensor that it has made before, if nothing holds it any
// more. Such a tensor must not reach Python, which could change it.
class Recycler {
 public:
  class Scope {
   public:
    explicit Scope(Recycler* recycler) : outer_(std::exchange(current(), recycler)) {}
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() { current() = outer_; }

   private:
    Recycler* outer_;
  };

  static Recycler*& current() {
    thread_local Recycler* recycler = nullptr;
    return recycler;
  }

  const at::Tensor* find(at::IntArrayRef sizes, at::ScalarType type) const {
    for (const at::Tensor& kept : kept_) {
      const bool fits = kept.scalar_type() == type && kept.sizes() == sizes;
      if (fits && kept.use_count() == 1 && kept.storage().use_count() == 1) return &kept;
    }
    return nullptr;
  }

  // Work whose shapes keep changing starts afresh now and then.
  void keep(const at::Tensor& made) {
    if (made.nbytes() > kMaxBytes) return;
    if (kept_.size() == kMaxTensors) kept_.clear();
    kept_.push_back(made);
  }

 private:
  static constexpr size_t kMaxTensors = 64, kMaxBytes = size_t{2} << 20;

  std::vector<at::Tensor> kept_;
};

}  // namespace flashcomm::cpu
