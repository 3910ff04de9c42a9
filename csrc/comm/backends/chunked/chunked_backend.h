#pragma once

#include "comm/backends/backend.h"
#include "comm/backends/chunked/pipeline.h"
#include "comm/transport/transport.h"

namespace flashcomm {

// The ops over the collectives of any transport. It fuses by cutting the matmul into chunks, each of which travels
// while the next is computed. A subclass keeps the ranks in step.
class ChunkedBackend : public Backend {
 public:
  ChunkedBackend(const Transport& transport, at::Device device)
      : Backend(transport.rank(), transport.size()), transport_(transport), device_(device) {}

  void finish(const at::Tensor& sum) override { pipeline_.finish(sum); }
  void finish_all() override { pipeline_.drain(); }

 protected:
  at::Tensor reduce(const Call& call, const Operands& operands) override;
  at::Tensor gather(const Call& call, const at::Tensor& x) override;
  Route choose_route(const Call& call, const Operands& operands) const override { return own_route(call, operands); }
  at::Tensor fused_reduce(const Call& call, const Route& route, const Operands& operands) override {
    return own_reduce(call, route, operands);
  }
  at::Tensor fused_gather(const Call& call, const Route& route, const Operands& operands) override;
  at::Tensor unfused_reduce(const Call& call, const Operands& operands) override;
  const char* wire_obstacle(const Call& call, const Operands& operands) const override;
  Route own_route(const Call& call, const Operands& operands) const final;
  at::Tensor own_reduce(const Call& call, const Route& route, const Operands& operands) final;

  // A chunk must take longer to send than a collective takes to start, and fusing must have enough of them to pay.
  virtual int64_t chunk_bytes() const { return int64_t{256} << 10; }
  virtual int64_t min_fused_chunks() const { return 4; }
  virtual int64_t max_chunks() const { return 8; }
  // Adds `bias`, if defined, to the real rows of this rank's result.
  void add_bias(const Call& call, const at::Tensor& out, const at::Tensor& bias) const;

  const Transport& transport() const { return transport_; }
  at::Device device() const { return device_; }

 private:
  class Partials;

  int64_t worthwhile_chunks(const Call& call, const Operands& operands) const;
  int64_t fused_chunks(const Call& call, const Operands& operands) const;
  // The first of about `chunks` tiles that cover this rank's result.
  Tile first_chunk(const Call& call, Wire wire, int64_t chunks) const;
  // These two only start the sum.
  at::Tensor reduce_by_exchange(const Call& call, Wire wire, const Partials& partials, const Tile& chunk,
                                const Operands& operands);
  at::Tensor reduce_on_device(const Call& call, const Partials& partials, int64_t width, const Operands& operands);
  void gather_shares(Wire wire, const at::Tensor& parts, const at::Tensor& bias, const at::Tensor& out,
                     const Tile& tile);

  const Transport& transport_;
  at::Device device_;
  Pipeline pipeline_;
};

}  // namespace flashcomm
