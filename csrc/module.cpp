// flashcomm._C. Importing it loads libflashcomm, which registers the ops; nothing here is on the hot path.
#include <c10/util/Exception.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "api/bindings.h"

namespace py = pybind11;
using namespace flashcomm::bindings;

namespace {

void log_warning(const std::string& message) {
  const py::gil_scoped_acquire gil;
  py::module_::import("logging").attr("getLogger")("flashcomm").attr("warning")("%s", message);
}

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

flashcomm::Tuning load_tuning(const std::string& backend, int group_size, const std::string& device) {
  const py::gil_scoped_acquire gil;
  return tuning_of(py::module_::import("flashcomm.profile").attr("load_for")(backend, group_size, device));
}

flashcomm::Settings python_settings() {
  const py::gil_scoped_acquire gil;
  auto settings = py::module_::import("flashcomm.config").attr("shared_settings")().cast<flashcomm::Settings>();
  settings.emplace(settings.begin(), "flashcomm's version",
                   py::module_::import("flashcomm").attr("__version__").cast<std::string>());
  return settings;
}

void follow_profile(const std::string& group, const std::string& device, const py::object& profile) {
  flashcomm::Tuning tuning = tuning_of(profile);
  const py::gil_scoped_release unlocked;
  retune(group, device, std::move(tuning));
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  set_host({log_warning, run_signal_handlers, load_tuning, python_settings});
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(std::move(thrown));
    } catch (const c10::ValueError& error) {  // c10's what() carries a C++ backtrace
      PyErr_SetString(PyExc_ValueError, error.what_without_backtrace());
    } catch (const c10::Error& error) {
      PyErr_SetString(PyExc_RuntimeError, error.what_without_backtrace());
    }
  });
  module.def("warm_up", warm_up, py::call_guard<py::gil_scoped_release>());
  module.def("skip_call", skip_call, py::call_guard<py::gil_scoped_release>());
  module.def("retune", follow_profile, "Makes a group follow another profile, or none.");
  module.def("tuned_fc1_min_tokens", tuned_fc1_min_tokens, "From the profile of a group that is set up; otherwise -1.");
  module.def("ascend_generation", ascend_generation, "The generation that the contract takes a chip for.");
  module.def("cpu_kernels", cpu_kernels, "The kernel builds that this CPU can run, fastest first.");
}
