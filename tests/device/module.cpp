#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "device.h"

namespace py = pybind11;

PYBIND11_MODULE(_checking_device, module) {
  module.def("register_device", &checking::register_device);
  module.def("make_backend", &checking::make_backend);
  module.def("fail_allocation_after", &checking::fail_allocation_after);
  module.def("open_communicators", &checking::open_communicators);
  module.def("set_link", &checking::set_link);
  py::enum_<checking::Link>(module, "Link")
      .value("UP", checking::Link::kUp)
      .value("DOWN", checking::Link::kDown)
      .value("SILENT", checking::Link::kSilent);
  module.def("hold_event_waits", &checking::hold_event_waits);
  module.def("has_waited_for", [](const std::string& name) {
    const auto locked = checking::lock();
    return checking::has_waited_for(name);
  });
  module.def("take_reports", [] {
    const auto locked = checking::lock();
    return checking::take_reports();
  });
  module.def("take_counts", [] {
    const auto locked = checking::lock();
    const checking::Counts counts = checking::take_counts();
    std::map<std::string, int64_t> launches;
    std::map<std::string, int64_t> written;
    for (const auto& [name, kind] : counts.by_name) {
      launches[name] = kind.launches;
      written[name] = kind.bytes_written;
    }
    return std::tuple(launches, written, counts.host_waits, counts.peak_bytes, counts.seconds);
  });
}
