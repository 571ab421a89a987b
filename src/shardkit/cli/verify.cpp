#include "shardkit/base/fail.h"
#include "shardkit/base/progress_bar.h"
#include "shardkit/cli/commands.h"
#include "shardkit/cli/output.h"
#include "shardkit/store/dcp_view.h"

namespace shardkit::cli {

namespace {

int report_failure(const std::string& path, bool json, int status, const std::string& reason) {
  if (json) {
    print_json(json_object(
        {{"path", path}, {"ok", false}, {"damaged", status == kExitFinding}, {"error", reason}}));
  }
  print_notice("verify: " + reason);
  return status;
}

std::string_view what_was_checked(const store::Source& source) {
  return source.has_checksums() ? "all checksums match"
                                : "complete; it has no checksums to show changed values";
}

}  // namespace

int verify(const std::string& path, bool json) {
  std::unique_ptr<store::Source> source;
  try {
    if (!io::default_file_system().status(path)) fail(quote(path), " does not exist");
    const std::string damage = find_damage([&] {
      ProgressBar bar("verify");
      source = store::open(path);
      source->verify(
          {.progress = [&](int64_t done, int64_t total) { bar.update_bytes(done, total); }});
      source->require_sure_shapes();
      store::verify_dcp_view(io::default_file_system(), path);
    });
    if (!damage.empty()) return report_failure(path, json, kExitFinding, damage);
  } catch (const std::exception& error) {
    return report_failure(path, json, kExitTrouble, error.what());
  }

  const int64_t tensors = std::ssize(source->tensors());
  const int64_t bytes = source->bytes();
  if (json) {
    print_json(json_object({{"path", path},
                            {"ok", true},
                            {"format", source->format_name()},
                            {"tensors", tensors},
                            {"bytes", bytes},
                            {"checksums", source->has_checksums()},
                            {"records_shapes", !source->shapes_are_inferred()}}));
  } else {
    print_line(concat(path, ": OK: ", count_text(tensors, "tensor"), " (", size_text(bytes), "), ",
                      what_was_checked(*source)));
  }
  return 0;
}

}  // namespace shardkit::cli
