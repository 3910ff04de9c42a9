// torch.ops.flashcomm: the schemas, and their real and meta kernels. Names with an underscore are private.
#include <ATen/ops/empty.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include "comm/group/registry.h"
#include "common/rows.h"
#include "common/settings.h"
#include "compute/device_kernels.h"
#include "ops/ops.h"

namespace flashcomm {
namespace {

using at::Tensor;
using c10::SymInt;
using std::string_view;
using Size = std::optional<int64_t>;
using TensorPair = std::tuple<Tensor, Tensor>;

// The keyword arguments of the matmul ops: in a schema, as parameters, and gathered up.
#define MM_SCHEMA                                                                               \
  "Tensor? bias=None, Tensor? x_scale=None, Tensor? w_scale=None, ScalarType? out_dtype=None, " \
  "int[]? shard_sizes=None, str fusion=\"auto\", str comm_mode=\"auto\""
#define MM_PARAMETERS                                                                                         \
  const std::optional<Tensor>&bias, const std::optional<Tensor>&x_scale, const std::optional<Tensor>&w_scale, \
      std::optional<at::ScalarType> out_dtype, at::OptionalIntArrayRef shard_sizes, string_view fusion,       \
      string_view comm_mode
#define MM_ARGUMENTS                                                        \
  MmArguments {                                                             \
    x, w, bias, x_scale, w_scale, out_dtype, shard_sizes, fusion, comm_mode \
  }

// A keyword of every op that sums.
#define WIRE_SCHEMA ", str wire=\"exact\""

// The last keyword of every collective that has a result. It is never read: python/flashcomm/_effects.py passes the
// result of the collective before, so that no compiler can swap the two.
#define AFTER_SCHEMA ", Tensor? after=None"
using After = const std::optional<Tensor>&;

// The arguments that say where a call's rows go, and how.
struct Sending {
  string_view group;
  Size size;
  string_view wire = "exact";
  int64_t align = 1;
  SymInt tokens = 0;
};

// A call with concrete tensors.
struct Real {
  static ops::Rows rows_of(const Sending& to) { return {to.size, to.align, to.tokens.expect_int(), to.wire}; }

  // x picks the group's back end, so without it the group cannot tell the peers of the mistake by itself.
  static at::Device device_of(Op op, const Tensor& x, const Sending& to) {
    if (x.defined()) return x.device();
    const std::string error = c10::str(name_of(op), ": x is None, but must be a tensor");
    skip_on_every_device(to.group, error);
    TORCH_CHECK_TYPE(false, error);
  }

  static std::shared_ptr<Group> group_for(Op op, const Tensor& x, const Sending& to) {
    return resolve_group(to.group, device_of(op, x, to));
  }

  static Tensor collective(Op op, const Tensor& x, const Sending& to) {
    return ops::run_collective(*group_for(op, x, to), op, x, rows_of(to));
  }

  static Tensor mm(Op op, const MmArguments& args, const Sending& to) {
    return ops::run_mm(*group_for(op, args.x, to), op, args, rows_of(to));
  }

  static void in_place(const Tensor& x, const Sending& to) {
    with_group(to.group, device_of(Op::kAllReduceInPlace, x, to),
               [&](Group& group) { ops::run_all_reduce_in_place(group, x, rows_of(to)); });
  }

  static Tensor copy(const Tensor& x, const Sending& to) {
    return ops::run_all_reduce_copy(*group_for(Op::kAllReduceInPlace, x, to), x, rows_of(to));
  }

  static Results norm(const Tensor& x, const NormArguments& norm, const Sending& to) {
    return ops::run_all_reduce_norm(*group_for(Op::kAllReduceNorm, x, to), x, norm, rows_of(to));
  }

  static Results mm_norm(const MmArguments& args, const NormArguments& norm, const Sending& to) {
    return ops::run_mm_all_reduce_norm(*group_for(Op::kMmAllReduceNorm, args.x, to), args, norm, rows_of(to));
  }

  static Results local_norm(const Tensor& x, const NormArguments& norm) { return ops::run_add_rms_norm(x, norm); }
};

// The same call traced: the checks and the shape of the result, with no group.
struct Meta {
  static SymInt result_rows(Op op, const Tensor& x, const Sending& to) {
    parse_wire(to.wire);
    if (gathers(op)) {
      check_gather(name_of(op), x, to.tokens);
      return to.tokens;
    }
    if (!scatters(op)) return x.sym_size(0);
    check_scatter(name_of(op), to.size.value_or(0), to.align);
    return rows_per_rank(x.sym_size(0), to.size.value_or(0), to.align);
  }

  static Tensor collective(Op op, const Tensor& x, const Sending& to) {
    if (!gathers(op)) check_summand(name_of(op), x);
    const SymInt rows = result_rows(op, x, to);
    std::vector<SymInt> sizes = x.sym_sizes().vec();
    sizes[0] = rows;
    return at::empty_symint(sizes, x.options());
  }

  static Tensor mm(Op op, const MmArguments& args, const Sending& to) {
    const at::ScalarType type = check_mm(name_of(op), args);
    return at::empty_symint({result_rows(op, args.x, to), args.w.sym_size(1)}, args.x.options().dtype(type));
  }

  static Tensor like(const Tensor& x) { return at::empty_symint(x.sym_sizes(), x.options()); }

  static void in_place(const Tensor& x, const Sending& to) {
    check_in_place(name_of(Op::kAllReduceInPlace), x);
    parse_wire(to.wire);
  }

  static Tensor copy(const Tensor& x, const Sending& to) {
    check_summable(name_of(Op::kAllReduceInPlace), x);
    parse_wire(to.wire);
    return like(x);
  }

  static Results norm(const Tensor& x, const NormArguments& norm, const Sending& to) {
    return norm_after(Op::kAllReduceNorm, x, collective(Op::kAllReduceNorm, x, to), norm);
  }

  static Results mm_norm(const MmArguments& args, const NormArguments& norm, const Sending& to) {
    return norm_after(Op::kMmAllReduceNorm, args.x, mm(Op::kMmAllReduceNorm, args, to), norm);
  }

  static Results norm_after(Op op, const Tensor& x, const Tensor& sum, const NormArguments& norm) {
    check_norm(name_of(op), norm, x, sum.sym_sizes(), sum.scalar_type());
    return {sum, like(sum)};
  }

  static Results local_norm(const Tensor& x, const NormArguments& norm) {
    check_add_rms_norm(x, norm);
    return {like(x), like(x)};
  }
};

TensorPair as_pair(Results results) {
  return {std::move(results.out), std::move(results.residual)};
}

template <typename Kernel>
void implement(torch::Library& library) {
  library.impl("mm_reduce_scatter", [](const Tensor& x, const Tensor& w, string_view group, int64_t size, MM_PARAMETERS,
                                       int64_t align, string_view wire, After) {
    return Kernel::mm(Op::kMmReduceScatter, MM_ARGUMENTS, {group, size, wire, align});
  });
  library.impl("mm_all_reduce",
               [](const Tensor& x, const Tensor& w, string_view group, MM_PARAMETERS, Size size, string_view wire,
                  After) { return Kernel::mm(Op::kMmAllReduce, MM_ARGUMENTS, {group, size, wire}); });
  // NOLINTBEGIN(performance-unnecessary-value-param): the dispatcher passes a SymInt by value
  library.impl("all_gather_mm",
               [](const Tensor& x, const Tensor& w, string_view group, SymInt tokens, MM_PARAMETERS, Size size, After) {
                 return Kernel::mm(Op::kAllGatherMm, MM_ARGUMENTS, {.group = group, .size = size, .tokens = tokens});
               });
  library.impl("all_gather", [](const Tensor& x, string_view group, SymInt tokens, Size size, After) {
    return Kernel::collective(Op::kAllGather, x, {.group = group, .size = size, .tokens = tokens});
  });
  // NOLINTEND(performance-unnecessary-value-param)
  library.impl("reduce_scatter",
               [](const Tensor& x, string_view group, int64_t size, int64_t align, string_view wire, After) {
                 return Kernel::collective(Op::kReduceScatter, x, {group, size, wire, align});
               });
  library.impl("all_reduce", [](const Tensor& x, string_view group, Size size, string_view wire, After) {
    return Kernel::collective(Op::kAllReduce, x, {group, size, wire});
  });
  library.impl("all_reduce_", [](const Tensor& x, string_view group, Size size, string_view wire) {
    Kernel::in_place(x, {group, size, wire});
  });
  library.impl("_all_reduce_copy", [](const Tensor& x, string_view group, Size size, string_view wire, After) {
    return Kernel::copy(x, {group, size, wire});
  });
  library.impl("all_reduce_norm", [](const Tensor& x, const Tensor& residual, const Tensor& weight, string_view group,
                                     double eps, Size size, string_view wire, After) {
    return as_pair(Kernel::norm(x, {residual, weight, eps}, {group, size, wire}));
  });
  library.impl("mm_all_reduce_norm",
               [](const Tensor& x, const Tensor& w, const Tensor& residual, const Tensor& weight, string_view group,
                  double eps, MM_PARAMETERS, Size size, string_view wire, After) {
                 return as_pair(Kernel::mm_norm(MM_ARGUMENTS, {residual, weight, eps}, {group, size, wire}));
               });
  library.impl("add_rms_norm", [](const Tensor& x, const Tensor& residual, const Tensor& weight, double eps) {
    return as_pair(Kernel::local_norm(x, {residual, weight, eps}));
  });
}

std::vector<std::string> explain_add_rms_norm(const Tensor& x) {
  check_summable("add_rms_norm", x);
  const bool fused = x.is_cpu() || device_kernels(x.device().type()) != nullptr;
  const char* reason = fused ? "one kernel adds and norms each row" : "on this device it is composed of ATen ops";
  return {"local",
          "the op talks to no other rank",
          fused ? "fused" : "unfused",
          name_of(CommMode::kNone),
          reason,
          name_of(Wire::kExact),
          ""};
}

// Returns the back end, why it was chosen, "fused" or "unfused", the comm mode, why that route, the wire,
// and why it is not the one that was asked for.
std::vector<std::string> explain(string_view op_name, const Tensor& x, const std::optional<Tensor>& maybe_w,
                                 string_view group_name, int64_t num_tokens, MM_PARAMETERS, int64_t align,
                                 const std::optional<Tensor>& residual, const std::optional<Tensor>& weight,
                                 std::optional<double> eps, string_view wire, bool deferred) {
  if (normalize(op_name) == "add_rms_norm") return explain_add_rms_norm(x);
  const Op op = parse_op(op_name);
  TORCH_CHECK_VALUE(has_norm(op) || !(residual || weight || eps), name_of(op), " takes no residual, weight or eps");
  TORCH_CHECK_VALUE(has_matmul(op) == maybe_w.has_value(), name_of(op), has_matmul(op) ? " needs" : " takes no", " w");
  const auto group = resolve_group(group_name, x.device());
  const ops::Rows rows{group->size(), align, num_tokens, wire, deferred};
  const Tensor w = maybe_w.value_or(Tensor());
  const auto [backend, why, route] =
      has_matmul(op) ? ops::explain_mm(*group, op, MM_ARGUMENTS, rows) : ops::explain_collective(*group, op, x, rows);
  return {backend,
          why,
          route.fused ? "fused" : "unfused",
          name_of(route.comm_mode),
          route.reason,
          name_of(route.wire),
          route.wire_reason};
}

struct Schema {
  const char* name;
  const char* parameters;
  const char* returns = "Tensor";
};

// The ops that have results.
constexpr Schema kSchemas[] = {
    {"mm_reduce_scatter",
     "Tensor x, Tensor w, str group_name, int group_size, *, " MM_SCHEMA ", int align=1" WIRE_SCHEMA AFTER_SCHEMA},
    {"mm_all_reduce",
     "Tensor x, Tensor w, str group_name, *, " MM_SCHEMA ", int? group_size=None" WIRE_SCHEMA AFTER_SCHEMA},
    {"all_gather_mm",
     "Tensor x, Tensor w, str group_name, *, SymInt num_tokens, " MM_SCHEMA ", int? group_size=None" AFTER_SCHEMA},
    {"reduce_scatter", "Tensor x, str group_name, int group_size, *, int align=1" WIRE_SCHEMA AFTER_SCHEMA},
    {"all_gather", "Tensor x, str group_name, *, SymInt num_tokens, int? group_size=None" AFTER_SCHEMA},
    {"all_reduce", "Tensor x, str group_name, *, int? group_size=None" WIRE_SCHEMA AFTER_SCHEMA},
    // What a compiled graph runs for all_reduce_: only an op that writes to no argument can have an effect.
    {"_all_reduce_copy", "Tensor x, str group_name, *, int? group_size=None" WIRE_SCHEMA AFTER_SCHEMA},
    {"all_reduce_norm",
     "Tensor x, Tensor residual, Tensor weight, str group_name, *, float eps, int? group_size=None" WIRE_SCHEMA
         AFTER_SCHEMA,
     "(Tensor, Tensor)"},
    {"mm_all_reduce_norm",
     "Tensor x, Tensor w, Tensor residual, Tensor weight, str group_name, *, float eps, " MM_SCHEMA
     ", int? group_size=None" WIRE_SCHEMA AFTER_SCHEMA,
     "(Tensor, Tensor)"},
    {"add_rms_norm", "Tensor x, Tensor residual, Tensor weight, *, float eps", "(Tensor, Tensor)"},
};

}  // namespace

TORCH_LIBRARY(flashcomm, library) {
  for (const auto& [name, parameters, returns] : kSchemas) {
    library.def(c10::str(name, "(", parameters, ") -> ", returns).c_str(), {at::Tag::pt2_compliant_tag});
  }
  library.def("all_reduce_(Tensor(a!) x, str group_name, *, int? group_size=None" WIRE_SCHEMA ") -> ()",
              {at::Tag::pt2_compliant_tag});
  library.def("_explain(str op, Tensor x, Tensor? w, str group_name, *, int num_tokens=0, " MM_SCHEMA
              ", int align=1, Tensor? residual=None, Tensor? weight=None, float? eps=None" WIRE_SCHEMA
              ", bool deferred=False) -> str[]",
              &explain);
}

TORCH_LIBRARY_IMPL(flashcomm, CompositeExplicitAutograd, library) {
  implement<Real>(library);
}

TORCH_LIBRARY_IMPL(flashcomm, Meta, library) {
  implement<Meta>(library);
}

// These ops are for inference: a backward pass through one is an error, never a silent zero.
TORCH_LIBRARY_IMPL(flashcomm, Autograd, library) {
  for (const Schema& op : kSchemas) library.impl(op.name, torch::autograd::autogradNotImplementedFallback());
  // It refuses gradients itself, and so is spared the boxed fallback.
  library.impl("all_reduce_", torch::CppFunction::makeFallthrough());
}

}  // namespace flashcomm
