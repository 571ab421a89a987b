// An object store in terms of S3's operations.
#include <aws/common/date_time.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <charconv>
#include <deque>

#include "shardkit/base/checksum.h"
#include "shardkit/base/fail.h"
#include "shardkit/base/interrupt.h"
#include "shardkit/io/object_store.h"
#include "shardkit/io/s3/client.h"

namespace shardkit::io {
namespace s3 {
namespace {

constexpr std::string_view kScheme = "s3://";
constexpr int kNotFound = 404;
constexpr int kConflict = 409;
constexpr int kPreconditionFailed = 412;

std::string field(const Fields& fields, const std::string& name) {
  const auto found = fields.find(name);
  return found == fields.end() ? "" : found->second;
}

int64_t number_in(const std::string& text) {
  int64_t number = 0;
  std::from_chars(text.data(), text.data() + text.size(), number);
  return number;
}

std::optional<std::chrono::seconds> time_in(const std::string& text) {
  aws_date_time time{};
  const aws_byte_cursor bytes = aws_byte_cursor_from_c_str(text.c_str());
  if (aws_date_time_init_from_str_cursor(&time, &bytes, AWS_DATE_FORMAT_AUTO_DETECT) != 0)
    return {};
  return std::chrono::seconds(time.timestamp);
}

Fields error_in(const Response& response) {
  const std::vector<Fields> parsed = parse_xml(response.body);
  return parsed.empty() ? Fields() : parsed.front();
}

/// Of an error's body it takes only the code and the message: the rest may repeat the request, with
/// its token.
[[noreturn]] void fail_for(std::string_view verb, const std::string& url, const Client& client,
                           const Response& response) {
  const Fields error = error_in(response);
  const std::string code = field(error, "Code");
  const std::string subject = concat("cannot ", verb, ' ', quote(url), ": ");
  if (code == "NoSuchKey") fail(subject, "there is no such object");
  if (std::string_view(aws_error_name(response.error)).starts_with("AWS_AUTH_")) {
    fail_inconclusive(subject, "no AWS credentials were found; set AWS_ACCESS_KEY_ID and ",
                      "AWS_SECRET_ACCESS_KEY, or AWS_PROFILE");
  }
  if (response.error == AWS_IO_TLS_ERROR_NEGOTIATION_FAILURE) {
    fail_inconclusive(subject, "TLS with ", quote(client.url()),
                      " failed; if it has a certificate ",
                      "of your own, name that in AWS_CA_BUNDLE");
  }
  if (response.status < 300)
    fail_inconclusive(subject, quote(client.url()), " failed: ", aws_error_str(response.error));
  fail_inconclusive(subject, quote(client.url()), " answered ", response.status,
                    code.empty() ? "" : " " + quote(code + ": " + field(error, "Message")));
}

class Download final : public Transfer {
 public:
  Download(const Client& client, std::string url, const Request& request)
      : client_(&client),
        url_(std::move(url)),
        size_(request.target.size()),
        call_(client, request) {}

  void wait() override {
    const Response& response = call_.wait();
    if (response.status == kPreconditionFailed)
      fail_inconclusive(quote(url_), " was replaced while it was being read; try again");
    if (response.error != 0) fail_for("read", url_, *client_, response);
    if (response.received != size_)
      fail_inconclusive("asked for ", size_, " bytes of ", quote(url_), " but got ",
                        response.received);
  }

 private:
  const Client* client_;
  std::string url_;
  size_t size_;
  Call call_;
};

class Upload final : public WritableFile {
 public:
  Upload(ObjectStore& store, const Client& client, std::string url, const Request& request)
      : store_(&store), client_(&client), url_(std::move(url)), call_(client, request) {}

  void append_gathered(std::span<const Bytes> buffers) override {
    WhileWaiting::call();
    poll_interrupt();
    for (const Bytes& buffer : buffers) {
      if (!buffer.empty() && !call_.write(buffer, /*is_last=*/false))
        fail_for("write", url_, *client_, call_.wait());
      size_ += std::ssize(buffer);
    }
  }

  void sync_and_close() override {
    call_.write({}, /*is_last=*/true);
    const Response& response = call_.wait();
    if (response.error == 0) return;
    // Some stores say this when the last request is repeated because its answer was lost.
    if (field(error_in(response), "Code") == "NoSuchUpload" &&
        store_->head(url_).value_or(ObjectInfo{}).size == size_) {
      return;
    }
    fail_for("write", url_, *client_, response);
  }

 private:
  ObjectStore* store_;
  const Client* client_;
  std::string url_;
  int64_t size_ = 0;
  Call call_;
};

class Bucket final : public ObjectStore {
 public:
  explicit Bucket(std::string name)
      : name_(std::move(name)), client_(new Client(name_, read_settings())) {}

  std::optional<ObjectInfo> head(const std::string& url) override {
    if (key_of(url).empty()) return std::nullopt;
    const Response response = send({"HeadObject", "HEAD", key_of(url)});
    if (response.status == kNotFound) return std::nullopt;
    // The answer has no body to give the reason in, which that of a listing has.
    if (response.error != 0 && response.status != 0) list(url, /*all=*/false);
    check("look up", url, response);
    return ObjectInfo{.size = number_in(field(response.headers, "content-length")),
                      .tag = field(response.headers, "etag")};
  }

  std::vector<ObjectInfo> list(const std::string& folder, bool all) override {
    const std::string prefix = key_of(folder).empty() ? "" : join_path(key_of(folder), "");
    Fields query{{"list-type", "2"}, {"delimiter", "/"}, {"prefix", prefix}};
    if (!all) query["max-keys"] = "2";  // The first may be an object that only marks the folder.
    std::vector<ObjectInfo> objects;
    for (bool more = true; more;) {
      const Response response = send({"ListObjectsV2", "GET", "", query});
      const std::vector<Fields> page = read_page(folder, response, {"Contents", "CommonPrefixes"});
      const auto now = time_in(field(response.headers, "date"));
      for (const Fields& entry : std::span(page).subspan(1)) {
        const bool is_folder = entry.at("") == "CommonPrefixes";
        const std::string key = field(entry, is_folder ? "Prefix" : "Key");
        if (key.size() <= prefix.size() + (is_folder ? 1 : 0)) continue;
        const auto written = time_in(field(entry, "LastModified"));
        objects.push_back(
            {key.substr(prefix.size(), key.size() - prefix.size() - (is_folder ? 1 : 0)), is_folder,
             number_in(field(entry, "Size")), field(entry, "ETag"),
             now && written ? *now - *written : std::chrono::seconds(0)});
      }
      query["continuation-token"] = field(page.front(), "NextContinuationToken");
      more = field(page.front(), "IsTruncated") == "true" && (all || objects.empty());
      if (more && query["continuation-token"].empty())
        fail_inconclusive("the listing of ", quote(folder),
                          " is cut short, and cannot be continued");
    }
    std::ranges::stable_sort(objects, {}, &ObjectInfo::name);
    return objects;
  }

  std::unique_ptr<Transfer> start_read(const std::string& url, const std::string& tag,
                                       int64_t offset, MutableBytes target) override {
    Request request{.key = key_of(url),
                    .type = AWS_S3_META_REQUEST_TYPE_GET_OBJECT,
                    .target = target,
                    .part_size = std::clamp<int64_t>(std::ssize(target), 8 << 20, 64 << 20)};
    request.headers["Range"] = concat("bytes=", offset, '-', offset + std::ssize(target) - 1);
    if (!tag.empty()) request.headers["If-Match"] = tag;
    return std::make_unique<Download>(*client_, url, request);
  }

  void put(const std::string& url, Bytes contents) override {
    check("write", url, send(put_request(url, contents)));
  }

  bool put_if(const std::string& url, Bytes contents, const std::string& tag) override {
    Request request = put_request(url, contents);
    tag.empty() ? request.headers["If-None-Match"] = "*" : request.headers["If-Match"] = tag;
    const Response response = send(request);
    const std::string code = field(error_in(response), "Code");
    if (response.status == kPreconditionFailed || response.status == kConflict ||
        code == "NoSuchKey")
      return false;
    check(code == "NotImplemented" ? "make the conditional write that a commit needs to" : "write",
          url, response);
    return true;
  }

  std::unique_ptr<WritableFile> start_upload(const std::string& url,
                                             std::optional<int64_t> size) override {
    // S3 takes at most 10,000 parts.
    const int64_t mebibytes = size ? std::max<int64_t>(8, (*size / 9'000 >> 20) + 1) : 64;
    return std::make_unique<Upload>(*this, *client_, url,
                                    Request{.method = "PUT",
                                            .key = key_of(url),
                                            .type = AWS_S3_META_REQUEST_TYPE_PUT_OBJECT,
                                            .part_size = mebibytes << 20});
  }

  void copy(const std::string& from, const std::string& to) override {
    check("copy", from,
          send({.method = "PUT",
                .key = key_of(to),
                .headers = {{"x-amz-copy-source", name_ + "/" + escape_path(key_of(from))}},
                .type = AWS_S3_META_REQUEST_TYPE_COPY_OBJECT}));
  }

  void remove(std::span<const std::string> urls) override {
    constexpr size_t kAtOnce = 64;
    while (!urls.empty()) {
      const std::span<const std::string> some = urls.first(std::min(kAtOnce, urls.size()));
      std::deque<Call> calls;
      for (const std::string& url : some)
        calls.emplace_back(*client_, Request{"DeleteObject", "DELETE", key_of(url)});
      for (size_t i = 0; i < some.size(); ++i) {
        if (calls[i].wait().status != kNotFound) check("remove", some[i], calls[i].wait());
      }
      urls = urls.subspan(some.size());
    }
  }

  /// It lists those of the whole bucket, since MinIO finds none by a part of their key.
  void abort_uploads(const std::string& prefix) override {
    constexpr int kForbidden = 403;
    Fields query{{"uploads", ""}};
    for (bool more = true; more;) {
      const Response response = send({"ListMultipartUploads", "GET", "", query});
      if (response.status == kForbidden) return;  // Then it is left to the bucket's lifecycle rule.
      const std::vector<Fields> page = read_page(prefix, response, {"Upload"});
      for (const Fields& upload : std::span(page).subspan(1)) {
        if (!field(upload, "Key").starts_with(key_of(prefix))) continue;
        const Response aborted = send({"AbortMultipartUpload",
                                       "DELETE",
                                       field(upload, "Key"),
                                       {{"uploadId", field(upload, "UploadId")}}});
        if (aborted.status != kNotFound && aborted.status != kForbidden)
          check("abort the uploads to", prefix, aborted);
      }
      query["key-marker"] = field(page.front(), "NextKeyMarker");
      query["upload-id-marker"] = field(page.front(), "NextUploadIdMarker");
      more = field(page.front(), "IsTruncated") == "true" && !query["key-marker"].empty();
    }
  }

 private:
  [[nodiscard]] std::string key_of(const std::string& url) const {
    return url.substr(std::min(url.size(), kScheme.size() + name_.size() + 1));
  }

  [[nodiscard]] Request put_request(const std::string& url, Bytes contents) const {
    return {"PutObject", "PUT", key_of(url), {}, {{"Content-Length", concat(contents.size())}},
            contents};
  }

  /// A bucket in another region says which. Every operation begins with a request made here.
  Response send(const Request& request) {
    const Client* client = client_;
    Response response = Call(*client, request).wait();
    Settings settings = client->settings();
    const std::string region = field(response.headers, "x-amz-bucket-region");
    if (response.error == 0 || region.empty() || region == settings.region) return response;
    settings.region = region;
    client_ = new Client(name_, settings);
    return Call(*client_, request).wait();
  }

  void check(std::string_view verb, const std::string& url, const Response& response) const {
    if (response.error != 0) fail_for(verb, url, *client_, response);
  }

  [[nodiscard]] std::vector<Fields> read_page(const std::string& url, const Response& response,
                                              const std::vector<std::string_view>& records) const {
    check("list", url, response);
    std::vector<Fields> page = parse_xml(response.body, records);
    if (page.empty() || !page.front().contains("IsTruncated")) {
      fail_inconclusive("cannot list ", quote(url), ": ", quote(client_.load()->url()),
                        " does not answer as S3 does");
    }
    return page;
  }

  std::string name_;
  std::atomic<const Client*> client_;
};

std::string bucket_in(const std::string& url) {
  std::string name = url.substr(kScheme.size(), url.find('/', kScheme.size()) - kScheme.size());
  // The URL is not repeated, since what stands before an @ is a secret.
  if (name.empty() || name.find_first_not_of("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
                                             "0123456789.-_") != std::string::npos) {
    fail_inconclusive(
        "an s3:// URL must begin with the name of a bucket; credentials and the ",
        "endpoint go in AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL");
  }
  for (const std::string_view step : {"/./", "/../"}) {
    if ((url + "/").find(step) != std::string::npos)
      fail_inconclusive(quote(url), " has a . or .. in it, which servers read in different ways");
  }
  return name;
}

}  // namespace
}  // namespace s3

ObjectStore& s3_bucket(const std::string& url) {
  const std::string name = s3::bucket_in(url);
  std::string configuration = concat(getpid());
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (std::string_view(*entry).starts_with("AWS_")) configuration.append("\n").append(*entry);
  }
  static std::mutex mutex;
  static auto* const buckets = new std::map<std::pair<std::string, uint64_t>, s3::Bucket>;
  s3::Client::initialise();
  const std::scoped_lock lock(mutex);
  return buckets->try_emplace({name, checksum(configuration)}, name).first->second;
}

}  // namespace shardkit::io
