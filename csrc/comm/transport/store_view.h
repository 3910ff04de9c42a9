#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

#include <algorithm>
#include <thread>

namespace flashcomm {

// A process group's store under a prefix, which does not keep that store alive: a TCPStore that outlived its group
// would hold on to the port, and a FileStore to the file. It waits by polling, so it never blocks the store's other
// users.
class StoreView final : public c10d::Store {
 public:
  using Bytes = std::vector<uint8_t>;
  using Keys = std::vector<std::string>;

  StoreView(c10::weak_intrusive_ptr<c10d::Store> store, std::string prefix)
      : store_(std::move(store)), prefix_(std::move(prefix)) {}

  c10::intrusive_ptr<Store> clone() override { return c10::make_intrusive<StoreView>(store_, prefix_); }

  void set(const std::string& key, const Bytes& value) override { viewed()->set(prefix_ + key, value); }
  int64_t add(const std::string& key, int64_t value) override { return viewed()->add(prefix_ + key, value); }
  bool deleteKey(const std::string& key) override { return viewed()->deleteKey(prefix_ + key); }
  int64_t getNumKeys() override { return viewed()->getNumKeys(); }

  Bytes get(const std::string& key) override {
    wait({key});
    return viewed()->get(prefix_ + key);
  }

  bool check(const Keys& keys) override {
    Keys prefixed;
    for (const std::string& key : keys) prefixed.push_back(prefix_ + key);
    return viewed()->check(prefixed);
  }

  void wait(const Keys& keys) override {
    const auto timeout = viewed()->getTimeout();
    wait(keys, timeout);
  }

  void wait(const Keys& keys, const std::chrono::milliseconds& timeout) override {
    using namespace std::chrono_literals;
    auto waited = 0ms;
    for (auto pause = 1ms; !check(keys); waited += pause, pause = std::min(pause + 1ms, 100ms)) {
      TORCH_CHECK(waited < timeout, "flashcomm: timed out waiting for a peer's entry in the group's store");
      std::this_thread::sleep_for(pause);
    }
  }

 private:
  c10::intrusive_ptr<Store> viewed() const {
    c10::intrusive_ptr<Store> store = store_.lock();
    TORCH_CHECK(store, "flashcomm: the process group has been destroyed");
    return store;
  }

  c10::weak_intrusive_ptr<c10d::Store> store_;
  std::string prefix_;
};

}  // namespace flashcomm
