// A whole folder in any foreign format is opened, read and verified. The input is its files, each
// as "@@@NAME\n" and then its bytes.
#include "../core/memory_file_system.h"
#include "shardkit/store/source.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace shardkit;
  const std::string input(data, data + size);
  try {
    test::MemoryFileSystem files;
    files.make_folder("/in");
    for (size_t at = input.find("@@@"); at != std::string::npos;) {
      const size_t name_end = input.find('\n', at);
      if (name_end == std::string::npos) break;
      const size_t next = input.find("@@@", name_end);
      files.create("/in/" + input.substr(at + 3, name_end - at - 3))
          ->append(io::as_bytes(input.substr(name_end + 1, next - name_end - 1)));
      at = next;
    }
    const auto source = store::open("/in", files);
    for (size_t i = 0; i < source->tensors().size(); ++i) {
      const store::TensorInfo& tensor = source->tensors()[i];
      if (tensor.bytes() > (1 << 20)) continue;
      const layout::Box whole = layout::Box::whole(tensor.shape);
      const size_t last = tensor.shape.size() - 1;
      for (const layout::Box& box :
           {tensor.shape.empty() ? whole : layout::chunk(whole, last, 2, 1), whole}) {
        std::vector<std::byte> target(box.numel() * dtype_size(tensor.dtype));
        const store::ReadRequest request{i, box, target.data()};
        source->read({&request, 1});
      }
    }
    source->verify({});
  } catch (const Error&) {
    return 0;
  }
  return 0;
}
