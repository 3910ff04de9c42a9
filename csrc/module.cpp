// flashcomm._C. Importing it registers the ops; nothing here is on the hot path.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>

#include "backends/ascend/contract.h"
#include "common/host.h"
#include "group/registry.h"
#include "kernels/kernels.h"

namespace py = pybind11;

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
    tuning.routes.push_back({.op = flashcomm::parse_op(text(route.attr("op"))),
                             .k = route.attr("k").cast<int64_t>(),
                             .n = route.attr("n").cast<int64_t>(),
                             .tokens = route.attr("tokens").cast<int64_t>(),
                             .fused = route.attr("fused").cast<bool>(),
                             .comm_mode = flashcomm::parse_comm_mode(text(route.attr("comm_mode"))),
                             .chunks = route.attr("chunks").cast<int32_t>()});
    text(route.attr("dtype")).copy(tuning.routes.back().dtype, sizeof(flashcomm::TunedRoute::dtype) - 1);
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

void skip_call(const std::string& group, const std::string& device) {
  flashcomm::resolve_group(group, at::Device(device))->skip();
}

void warm_up(const std::string& group, const std::string& device) {
  flashcomm::resolve_group(group, at::Device(device))->warm_up();
}

int64_t tuned_fc1_min_tokens(const std::string& group, const std::string& device) {
  const auto found = flashcomm::find_group(group, at::Device(device).type());
  return found ? found->tuned_fc1_min_tokens() : flashcomm::Tuning::kUntuned;
}

void retune(const std::string& group, const std::string& device, const py::object& profile) {
  flashcomm::Tuning tuning = tuning_of(profile);
  const py::gil_scoped_release unlocked;
  flashcomm::resolve_group(group, at::Device(device))->retune(std::move(tuning));
}

std::vector<std::string> cpu_kernels() {
  std::vector<std::string> names;
  for (const auto& build : flashcomm::kernels::available()) names.emplace_back(build.name);
  return names;
}

const char* ascend_generation(std::string_view soc_name) {
  constexpr std::array kNames = {"A2", "A3", "A5", "no fused ops"};
  return kNames.at(static_cast<size_t>(flashcomm::ascend::chip_named(soc_name)));
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  flashcomm::host() = {log_warning, run_signal_handlers, load_tuning, python_settings};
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
  module.def("retune", retune, "Makes a group follow another profile, or none.");
  module.def("tuned_fc1_min_tokens", tuned_fc1_min_tokens, "From the profile of a group that is set up; otherwise -1.");
  module.def("ascend_generation", ascend_generation, "The generation that the contract takes a chip for.");
  module.def("cpu_kernels", cpu_kernels, "The kernel builds that this CPU can run, fastest first.");
}
