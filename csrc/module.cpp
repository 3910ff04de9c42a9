// flashcomm._C. Importing it registers the ops; nothing here is on the hot path.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>

#include "backends/ascend/contract.h"
#include "common/host.h"
#include "kernels/kernels.h"

namespace py = pybind11;

namespace {

void log_warning(const std::string& message) {
  const py::gil_scoped_acquire gil;
  py::module_::import("logging").attr("getLogger")("flashcomm").attr("warning")("%s", message);
}

void run_signal_handlers() {
  if (!flashcomm::on_main_thread()) return;
  const py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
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
  flashcomm::host() = {.warn = log_warning, .check_interrupt = run_signal_handlers};
  module.def("ascend_generation", ascend_generation, "The generation that the contract takes a chip for.");
  module.def("cpu_kernels", cpu_kernels, "The kernel builds that this CPU can run, fastest first.");
}
