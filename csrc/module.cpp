// flashcomm._C. Importing it loads libflashcomm, which registers the ops; nothing here is on the hot path.
#include <c10/util/Exception.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "api/bindings.h"

namespace py = pybind11;
using namespace flashcomm::bindings;

namespace {

void run_signal_handlers() {
  const py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

using flashcomm::Thresholds;
using Key = std::tuple<std::string, std::string, int64_t>;

// `profile` is a flashcomm.profile.Profile, or None.
flashcomm::Tuning tuning_of(const py::handle& profile) {
  if (profile.is_none()) return {};
  const auto text = [](const py::handle& value) { return value.cast<std::string>(); };
  const auto threshold = [&](const char* name) {
    return profile.attr(name).cast<std::optional<int64_t>>().value_or(Thresholds::kNever);
  };
  flashcomm::Tuning tuning{threshold("fc1_min_tokens"), threshold("overlap_min_tokens")};
  for (const py::handle route : profile.attr("routes")) {
    flashcomm::TunedRoute& tuned = tuning.routes.emplace_back(tuned_route(
        text(route.attr("op")), text(route.attr("dtype")), text(route.attr("comm_mode")), text(route.attr("wire"))));
    tuned.k = route.attr("k").cast<int64_t>();
    tuned.n = route.attr("n").cast<int64_t>();
    tuned.tokens = route.attr("tokens").cast<int64_t>();
    tuned.fused = route.attr("fused").cast<bool>();
    tuned.chunks = route.attr("chunks").cast<int32_t>();
  }
  return tuning;
}

// The other way: the fields of that class, and of its routes, as tuples.
py::object fields_of(const flashcomm::Profile& profile) {
  const auto& [key, tuning] = profile;
  const auto threshold = [](int64_t tokens) {
    return tokens == Thresholds::kNever ? std::nullopt : std::optional(tokens);
  };
  py::list routes;
  for (const flashcomm::TunedRoute& route : tuning.routes) {
    const auto [op, dtype, comm_mode, wire] = words_of(route);
    routes.append(
        py::make_tuple(op, dtype, route.k, route.n, route.tokens, route.fused, comm_mode, route.chunks, wire));
  }
  return py::make_tuple(key.hardware, key.backend, key.group_size, threshold(tuning.fc1_min_tokens), routes,
                        threshold(tuning.overlap_min_tokens));
}

flashcomm::ProfileKey key_of(const Key& key) {
  return {std::get<0>(key), std::get<1>(key), std::get<2>(key)};
}

// The functions are never released, because the library keeps its hooks until after the interpreter has gone.
void set_hooks(py::function warn, py::function device_name, py::function is_capturing, py::function shared_settings,
               std::string ucx_package) {
  set_host({
      .warn =
          [warn = warn.release()](const std::string& message) {
            const py::gil_scoped_acquire gil;
            warn(message);
          },
      .run_signal_handlers = run_signal_handlers,
      .device_name =
          [device_name = device_name.release()](const std::string& device) {
            const py::gil_scoped_acquire gil;
            return device_name(device).cast<std::string>();
          },
      .may_be_capturing =
          [is_capturing = is_capturing.release()](const std::string& device) {
            const py::gil_scoped_acquire gil;
            return is_capturing(device).cast<bool>();
          },
      .settings =
          [shared_settings = shared_settings.release()] {
            const py::gil_scoped_acquire gil;
            return shared_settings().cast<flashcomm::Settings>();
          },
      .ucx_package = std::move(ucx_package),
  });
}

py::tuple fc1_rule_of(const std::string& group, int64_t group_size, const std::string& device_type,
                      const std::string& fc1, std::optional<int64_t> min_tokens, bool is_prefill,
                      bool is_context_parallel) {
  const flashcomm::Fc1Rule rule = fc1_rule(
      {group_size, device_type == "cpu", fc1, min_tokens, is_prefill, is_context_parallel}, group, device_type);
  py::list ranges;
  for (const auto& [first, enabled, reason] : rule.ranges) ranges.append(py::make_tuple(first, enabled, reason));
  return py::make_tuple(rule.default_align, ranges);
}

void follow_profile(const std::string& group, const std::string& device, const py::object& profile) {
  flashcomm::Tuning tuning = tuning_of(profile);
  const py::gil_scoped_release unlocked;
  retune(group, device, std::move(tuning));
}

}  // namespace

namespace flashcomm::python {
void bind_decoder(py::module_& module);  // in python/decoder.cpp
}

PYBIND11_MODULE(_C, module) {
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(std::move(thrown));
    } catch (const c10::ValueError& error) {  // c10's what() carries a C++ backtrace
      PyErr_SetString(PyExc_ValueError, error.what_without_backtrace());
    } catch (const c10::Error& error) {
      PyErr_SetString(PyExc_RuntimeError, error.what_without_backtrace());
    }
  });
  flashcomm::python::bind_decoder(module);
  module.def("set_hooks", set_hooks, "Passes down how to warn, and where set-up gets names and settings.");
  module.def("warm_up", warm_up, py::call_guard<py::gil_scoped_release>());
  module.def("skip_call", skip_call, py::call_guard<py::gil_scoped_release>());
  module.def("begin_request", begin_request, py::call_guard<py::gil_scoped_release>());
  module.def("end_request", end_request, py::call_guard<py::gil_scoped_release>());
  module.def("abandon_request", abandon_request, py::call_guard<py::gil_scoped_release>());
  module.def("retune", follow_profile, "Makes a group follow another profile, or none.");
  module.def("thresholds", [](const std::string& group, const std::string& device) {
    const auto [fc1, overlap, reach, crosses_links] = thresholds(group, device);
    return py::make_tuple(fc1, overlap, reach, crosses_links);
  });
  module.def("fc1_rule", fc1_rule_of);
  module.def("default_fc1_min_tokens", default_fc1_min_tokens);
  module.def("trim", trim);
  module.def("normalize", normalize);
  module.def("parse_choice", parse_choice);
  module.def("parse_integer", parse_integer);
  module.def("cpu_name", cpu_name);
  module.def("default_profile_path",
             [](const Key& key) { return py::bytes(flashcomm::bindings::default_profile_path(key_of(key))); });
  module.def("profile_path",
             [](const Key& key) { return py::bytes(flashcomm::bindings::profile_path(key_of(key)).value_or("")); });
  module.def("read_profile", [](const std::string& path) { return fields_of(read_profile(path)); });
  module.def("ascend_generation", ascend_generation, "The generation that the contract takes a chip for.");
  module.def("cpu_kernels", cpu_kernels, "The kernel builds that this CPU can run, fastest first.");
  module.def("panels_match_aten", panels_match_aten, "Whether our CPU matmul serves any number of rows.");
}
