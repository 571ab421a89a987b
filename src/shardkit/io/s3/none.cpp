#include "shardkit/base/fail.h"
#include "shardkit/io/object_store.h"

namespace shardkit::io {

ObjectStore& s3_bucket(const std::string& /*url*/) {
  fail_inconclusive("this build of shardkit cannot use s3:// URLs, since AWS's client library was ",
                    "not found; in the source folder run scripts/setup.sh s3, and build again");
}

}  // namespace shardkit::io
