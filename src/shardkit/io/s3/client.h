#pragma once

// AWS's C client, which finds credentials, signs, retries and splits transfers, behind C++ types.

#include <aws/s3/s3_client.h>

#include <condition_variable>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "shardkit/io/file_system.h"
#include "shardkit/io/s3/settings.h"

namespace shardkit::io::s3 {

using Fields = std::map<std::string, std::string>;

struct Request {
  const char* operation = "";  ///< As in S3's API reference.
  const char* method = "GET";
  std::string key;
  Fields query;
  Fields headers;
  Bytes body;  ///< Like `target`, it must outlive the call.
  aws_s3_meta_request_type type = AWS_S3_META_REQUEST_TYPE_DEFAULT;
  MutableBytes target;  ///< For the bytes of an object; other answers go to `Response::body`.
  int64_t part_size = 0;
};

struct Response {
  int error = 0;   ///< The library's code.
  int status = 0;  ///< HTTP's; 0 if the server did not answer.
  Fields headers;  ///< With names in lower case.
  std::string body;
  size_t received = 0;  ///< Into `Request::target`.
};

/// One bucket in one region. It is never destroyed, since the library's threads may be using it.
class Client {
 public:
  /// Must come before any other use of the library.
  static void initialise();

  Client(const std::string& bucket, const Settings& settings);

  [[nodiscard]] const Settings& settings() const { return settings_; }
  /// The bucket's, in HTTP.
  [[nodiscard]] const std::string& url() const { return url_; }

 private:
  friend class Call;

  Settings settings_;
  std::string url_;
  aws_s3_client* client_ = nullptr;
};

/// A request that is under way. Destroying it cancels that, and waits until it has ended.
class Call {
 public:
  Call(const Client& client, const Request& request);
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call();

  /// For an upload. False if the request has failed.
  bool write(Bytes bytes, bool is_last);
  const Response& wait();

 private:
  void wait_for(const bool& flag);
  void signal(bool& flag);

  aws_s3_meta_request* request_ = nullptr;
  aws_byte_buf target_;
  Response response_;  ///< The library's threads write it until `ended_`.

  std::mutex mutex_;  ///< Guards the flags.
  std::condition_variable changed_;
  bool writable_ = false;
  bool ended_ = false;
  bool released_ = false;
};

/// Escapes a key for a URL's path.
std::string escape_path(std::string_view key);

/// The root's text fields, and then the fields of each of its children that `records` names, with
/// that name under "". Empty if the text is not XML.
std::vector<Fields> parse_xml(std::string_view text,
                              const std::vector<std::string_view>& records = {});

}  // namespace shardkit::io::s3
