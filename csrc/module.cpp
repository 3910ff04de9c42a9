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

// `profile` is a flashcomm.profile.Profile, or None.
flashcomm::Tuning tuning_of(const py::handle& profile) {
  if (profile.is_none()) return {};
  const auto text = [](const py::handle& value) { return value.cast<std::string>(); };
  flashcomm::Tuning tuning{profile.attr("fc1_min_tokens").cast<std::optional<int64_t>>().value_or(INT64_MAX)};
  for (const py::handle route : profile.attr("routes")) {
    flashcomm::TunedRoute& tuned = tuning.routes.emplace_back(
        tuned_route(text(route.attr("op")), text(route.attr("dtype")), text(route.attr("comm_mode"))));
    tuned.k = route.attr("k").cast<int64_t>();
    tuned.n = route.attr("n").cast<int64_t>();
    tuned.tokens = route.attr("tokens").cast<int64_t>();
    tuned.fused = route.attr("fused").cast<bool>();
    tuned.chunks = route.attr("chunks").cast<int32_t>();
  }
  return tuning;
}

// The functions are never released, because the library keeps its hooks until after the interpreter has gone.
void set_hooks(py::function warn, py::function load_profile, py::function shared_settings, std::string ucx_package) {
  set_host({
      .warn =
          [warn = warn.release()](const std::string& message) {
            const py::gil_scoped_acquire gil;
            warn(message);
          },
      .run_signal_handlers = run_signal_handlers,
      .load_tuning =
          [load_profile = load_profile.release()](const std::string& backend, int size, const std::string& device) {
            const py::gil_scoped_acquire gil;
            return tuning_of(load_profile(backend, size, device));
          },
      .settings =
          [shared_settings = shared_settings.release()] {
            const py::gil_scoped_acquire gil;
            return shared_settings().cast<flashcomm::Settings>();
          },
      .ucx_package = std::move(ucx_package),
  });
}

void follow_profile(const std::string& group, const std::string& device, const py::object& profile) {
  flashcomm::Tuning tuning = tuning_of(profile);
  const py::gil_scoped_release unlocked;
  retune(group, device, std::move(tuning));
}

}  // namespace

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
  module.def("set_hooks", set_hooks, "Passes down how to warn, and where set-up gets its profile and settings.");
  module.def("warm_up", warm_up, py::call_guard<py::gil_scoped_release>());
  module.def("skip_call", skip_call, py::call_guard<py::gil_scoped_release>());
  module.def("begin_request", begin_request, py::call_guard<py::gil_scoped_release>());
  module.def("abandon_request", abandon_request, py::call_guard<py::gil_scoped_release>());
  module.def("retune", follow_profile, "Makes a group follow another profile, or none.");
  module.def("tuned_fc1_min_tokens", tuned_fc1_min_tokens, py::call_guard<py::gil_scoped_release>(),
             "Of a group that is set up; see common/tuning.h.");
  module.def("ascend_generation", ascend_generation, "The generation that the contract takes a chip for.");
  module.def("cpu_kernels", cpu_kernels, "The kernel builds that this CPU can run, fastest first.");
}
