#include "shardkit/comm/collectives.h"
#include "shardkit/comm/connect.h"
#include "shardkit/comm/environment.h"
#include "shardkit/comm/mesh_state.h"
#include "shardkit/python/binding.h"

namespace shardkit::python {
namespace {

comm::BackendFactory backend_factory(const py::object& function) {
  if (function.is_none()) return {};
  return [function = share(function)](const comm::Peers& peers) {
    const py::gil_scoped_acquire gil;
    return (*function)(peers.store, peers.rank, peers.size(), peers.timeout, peers.job_ranks)
        .cast<c10::intrusive_ptr<c10d::Backend>>();
  };
}

Mesh connect_ranks(const py::object& store, int rank, std::vector<int> job_ranks, int replicas,
                   at::Device device, std::chrono::milliseconds timeout, std::string master_host,
                   bool rank_0_hosts_store, const py::object& make_backend, bool trains) {
  const auto size = static_cast<int>(job_ranks.size());
  const comm::Connection connection{
      .peers = {store.is_none() ? nullptr : store.cast<c10::intrusive_ptr<c10d::Store>>(), rank,
                std::move(job_ranks), comm::default_timeout(timeout), std::move(master_host),
                rank_0_hosts_store},
      .position = comm::arrange(rank, size, replicas, 0),
      .device = device,
      .make_backend = backend_factory(make_backend),
      .simulated = store.is_none() && size > 1,
      .trains = trains};
  const py::gil_scoped_release no_gil;
  return Mesh(comm::connect(connection));
}

}  // namespace

void bind_mesh(py::module_& module) {
  module.def("close_communicators", &comm::close_communicators, ReleaseGil());
  py::class_<Mesh>(module, "Mesh")
      .def(py::init(&connect_ranks), py::arg("store"), py::arg("rank"), py::arg("job_ranks"),
           py::arg("replicas"), py::arg("device"), py::arg("timeout"), py::arg("master_host"),
           py::arg("rank_0_hosts_store"), py::arg("make_backend"), py::arg("trains") = true)
      .def_property_readonly("rank", &Mesh::rank)
      .def_property_readonly("size", &Mesh::size)
      .def_property_readonly("shards", &Mesh::shards)
      .def(
          "any",
          [](const Mesh& self, const std::string& operation, bool mine) {
            return self.state()->channel->any(operation, mine);
          },
          ReleaseGil())
      .def(
          "all_equal",
          [](const Mesh& self, const std::string& operation, const std::string& mine) {
            return self.state()->channel->all_equal(operation, mine);
          },
          ReleaseGil());
}

}  // namespace shardkit::python
