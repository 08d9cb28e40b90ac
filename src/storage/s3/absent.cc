// Takes the place of the rest of this folder in a build without S3.

#include "base/errors.h"
#include "storage/s3/storage.h"

namespace shardkeep {

std::shared_ptr<Storage> s3_storage() {
  fail(ErrorCode::kUnsupported, "this build has no S3; configure it with -DSHARDKEEP_S3=ON");
}

}  // namespace shardkeep
