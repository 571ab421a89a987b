#include "shardkit/io/s3/client.h"

#include <aws/auth/credentials.h>
#include <aws/common/uri.h>
#include <aws/common/xml_parser.h>
#include <aws/http/request_response.h>
#include <aws/io/channel_bootstrap.h>
#include <aws/io/event_loop.h>
#include <aws/io/host_resolver.h>
#include <aws/io/tls_channel_handler.h>
#include <aws/s3/s3_endpoint_resolver.h>
#include <aws/sdkutils/endpoints_rule_engine.h>
#include <unistd.h>

#include <algorithm>
#include <thread>
#include <utility>

#include "shardkit/base/fail.h"
#include "shardkit/base/interrupt.h"

namespace shardkit::io::s3 {
namespace {

aws_allocator* allocator() {
  return aws_default_allocator();
}

aws_byte_cursor cursor(std::string_view text) {
  return aws_byte_cursor_from_array(text.data(), text.size());
}

std::string text_of(aws_byte_cursor bytes) {
  return {reinterpret_cast<const char*>(bytes.ptr), bytes.len};
}

template <typename T, typename Release>
auto owning(T* pointer, Release release, std::string_view what) {
  if (pointer == nullptr) fail_inconclusive("cannot ", what, ": ", aws_error_str(aws_last_error()));
  return std::unique_ptr<T, Release>(pointer, release);
}

/// What `append` adds to a buffer.
template <typename Append>
std::string appended(const Append& append) {
  aws_byte_buf buffer{};
  aws_byte_buf_init(&buffer, allocator(), 0);
  append(&buffer);
  std::string text = text_of(aws_byte_cursor_from_buf(&buffer));
  aws_byte_buf_clean_up(&buffer);
  return text;
}

std::string escape_parameter(std::string_view text) {
  const aws_byte_cursor raw = cursor(text);
  return appended([&](aws_byte_buf* out) { aws_byte_buf_append_encoding_uri_param(out, &raw); });
}

/// The threads that all clients share. A forked child has none of them, and makes its own.
aws_client_bootstrap* bootstrap() {
  static std::mutex mutex;
  static auto* const by_process = new std::map<pid_t, aws_client_bootstrap*>;
  const std::scoped_lock lock(mutex);
  aws_client_bootstrap*& shared = (*by_process)[getpid()];
  if (shared != nullptr) return shared;
  // A host has several ranks, each with threads of its own.
  const auto threads =
      static_cast<uint16_t>(std::clamp(std::thread::hardware_concurrency() / 2, 1U, 8U));
  const auto loops = owning(aws_event_loop_group_new_default(allocator(), threads, nullptr),
                            aws_event_loop_group_release, "start the S3 client's threads");
  const aws_host_resolver_default_options names{.max_entries = 16, .el_group = loops.get()};
  const auto resolver = owning(aws_host_resolver_new_default(allocator(), &names),
                               aws_host_resolver_release, "start the S3 client's resolver");
  const aws_client_bootstrap_options options{loops.get(), resolver.get()};
  shared = owning(aws_client_bootstrap_new(allocator(), &options), aws_client_bootstrap_release,
                  "start the S3 client")
               .release();
  return shared;
}

std::string resolve_endpoint(const std::string& bucket, const Settings& settings) {
  const auto rules = owning(aws_s3_endpoint_resolver_new(allocator()),
                            aws_endpoints_rule_engine_release, "read the rules for endpoints");
  const auto facts = owning(aws_endpoints_request_context_new(allocator()),
                            aws_endpoints_request_context_release, "choose an endpoint");
  for (const auto& [name, text] :
       Fields{{"Bucket", bucket}, {"Region", settings.region}, {"Endpoint", settings.endpoint}}) {
    if (!text.empty())
      aws_endpoints_request_context_add_string(allocator(), facts.get(), cursor(name),
                                               cursor(text));
  }
  for (const auto& [name, flag] : {std::pair("ForcePathStyle", settings.path_style),
                                   {"UseFIPS", settings.fips},
                                   {"UseDualStack", settings.dual_stack}}) {
    aws_endpoints_request_context_add_boolean(allocator(), facts.get(), cursor(name), flag);
  }
  aws_endpoints_resolved_endpoint* found = nullptr;
  aws_endpoints_rule_engine_resolve(rules.get(), facts.get(), &found);
  const auto endpoint =
      owning(found, aws_endpoints_resolved_endpoint_release, "choose an endpoint");
  aws_byte_cursor text{};
  if (aws_endpoints_resolved_endpoint_get_url(found, &text) == AWS_OP_SUCCESS) return text_of(text);
  aws_endpoints_resolved_endpoint_get_error(found, &text);
  fail_inconclusive("there is no endpoint for the bucket ", quote(bucket), ": ",
                    quote(text_of(text)));
}

auto make_tls_context(const std::string& ca_bundle) {
  aws_tls_ctx_options options{};
  aws_tls_ctx_options_init_default_client(&options, allocator());
  const bool read = ca_bundle.empty() || aws_tls_ctx_options_override_default_trust_store_from_path(
                                             &options, nullptr, ca_bundle.c_str()) == 0;
  aws_tls_ctx* context = read ? aws_tls_client_ctx_new(allocator(), &options) : nullptr;
  aws_tls_ctx_options_clean_up(&options);
  return owning(context, aws_tls_ctx_release,
                ca_bundle.empty() ? "set up TLS" : "use the certificates in " + quote(ca_bundle));
}

Fields fields_of(const aws_http_headers* headers) {
  Fields fields;
  for (size_t i = 0; headers != nullptr && i < aws_http_headers_count(headers); ++i) {
    aws_http_header header{};
    aws_http_headers_get_index(headers, i, &header);
    std::string name = text_of(header.name);
    for (char& c : name) c = static_cast<char>(aws_lookup_table_to_lower_get()[uint8_t(c)]);
    fields[name] = text_of(header.value);
  }
  return fields;
}

struct XmlWalk {
  const std::vector<std::string_view>& records;
  std::vector<Fields> found{1};
  size_t current = 0;
};

int visit_xml_child(aws_xml_node* node, void* data) {
  XmlWalk& walk = *static_cast<XmlWalk*>(data);
  const std::string name = text_of(aws_xml_node_get_name(node));
  if (walk.current == 0 && std::ranges::count(walk.records, name) > 0) {
    walk.current = walk.found.size();
    walk.found.push_back({{"", name}});
    const int result = aws_xml_node_traverse(node, visit_xml_child, data);
    walk.current = 0;
    return result;
  }
  aws_byte_cursor body{};
  if (aws_xml_node_as_body(node, &body) != AWS_OP_SUCCESS) return AWS_OP_ERR;
  walk.found[walk.current][name] = appended([&](aws_byte_buf* out) {
    aws_byte_buf_reserve(out, body.len);
    aws_byte_buf_append_unescaped_xml(allocator(), body, out);
  });
  return AWS_OP_SUCCESS;
}

}  // namespace

void Client::initialise() {
  static std::once_flag once;
  std::call_once(once, [] {
    g_aws_channel_max_fragment_size = size_t{256} << 10;  // By default a system call moves 16 KiB.
    aws_s3_library_init(allocator());
  });
}

Client::Client(const std::string& bucket, const Settings& settings)
    : settings_(settings), url_(resolve_endpoint(bucket, settings)) {
  const auto tls = make_tls_context(settings.ca_bundle);
  const aws_credentials_provider_chain_default_options chain{.bootstrap = bootstrap(),
                                                             .tls_ctx = tls.get()};
  const auto credentials = owning(aws_credentials_provider_new_chain_default(allocator(), &chain),
                                  aws_credentials_provider_release, "look for AWS credentials");
  aws_signing_config_aws signing{.config_type = AWS_SIGNING_CONFIG_AWS};
  aws_s3_init_default_signing_config(&signing, cursor(settings.region), credentials.get());

  // The library's own default gives up early when many requests are throttled at once.
  const aws_exponential_backoff_retry_options backoff{
      .el_group = bootstrap()->event_loop_group,
      .max_retries = std::clamp<size_t>(settings.attempts - 1, 1, 63),
      .backoff_scale_factor_ms = 100};
  const auto retries = owning(aws_retry_strategy_new_exponential_backoff(allocator(), &backoff),
                              aws_retry_strategy_release, "set up retries");

  aws_tls_connection_options connection{};
  aws_tls_connection_options_init_from_ctx(&connection, tls.get());
  const aws_s3_client_config config{.region = cursor(settings.region),
                                    .client_bootstrap = bootstrap(),
                                    .tls_mode = AWS_MR_TLS_ENABLED,
                                    .tls_connection_options = &connection,
                                    .signing_config = &signing,
                                    .part_size = uint64_t{8} << 20,
                                    .throughput_target_gbps = 10,
                                    .memory_limit_in_bytes = uint64_t{1} << 30,
                                    .retry_strategy = retries.get()};
  aws_s3_client* client = aws_s3_client_new(allocator(), &config);
  aws_tls_connection_options_clean_up(&connection);
  client_ = owning(client, aws_s3_client_release, "start the S3 client").release();
}

Call::Call(const Client& client, const Request& request)
    : target_(aws_byte_buf_from_empty_array(request.target.data(), request.target.size())) {
  aws_uri endpoint{};
  const aws_byte_cursor url = cursor(client.url());
  if (aws_uri_init_parse(&endpoint, allocator(), &url) != AWS_OP_SUCCESS)
    fail_inconclusive("the endpoint ", quote(client.url()), " is not a URL");
  const auto parsed = owning(&endpoint, aws_uri_clean_up, "");
  std::string path = join_path(text_of(*aws_uri_path(&endpoint)) + "/", escape_path(request.key));
  for (char separator = '?'; const auto& [name, value] : request.query)
    path += concat(std::exchange(separator, '&'), name, '=', escape_parameter(value));

  const auto message =
      owning(aws_http_message_new_request(allocator()), aws_http_message_release, "make a request");
  aws_http_message_set_request_method(message.get(), cursor(request.method));
  aws_http_message_set_request_path(message.get(), cursor(path));
  for (const auto& [name, value] : request.headers)
    aws_http_message_add_header(message.get(), {cursor(name), cursor(value)});

  aws_s3_meta_request_options options{
      .type = request.type,
      .message = message.get(),
      .send_using_async_writes = request.type == AWS_S3_META_REQUEST_TYPE_PUT_OBJECT,
      .request_body = aws_byte_cursor_from_array(request.body.data(), request.body.size()),
      .part_size = static_cast<uint64_t>(request.part_size),
      .user_data = this,
      .endpoint = &endpoint};
  if (request.type == AWS_S3_META_REQUEST_TYPE_DEFAULT)
    options.operation_name = cursor(request.operation);
  // The library would take the source's bucket from the name of the host.
  std::string source;
  if (const auto header = request.headers.find("x-amz-copy-source");
      header != request.headers.end()) {
    source = join_path(client.url(), header->second.substr(header->second.find('/') + 1));
    options.copy_source_uri = cursor(source);
  }
  options.headers_callback = [](aws_s3_meta_request*, const aws_http_headers* headers, int,
                                void* self) {
    static_cast<Call*>(self)->response_.headers = fields_of(headers);
    return AWS_OP_SUCCESS;
  };
  if (request.type == AWS_S3_META_REQUEST_TYPE_GET_OBJECT) {
    options.recv_buffer = &target_;
  } else {
    options.body_callback = [](aws_s3_meta_request*, const aws_byte_cursor* part, uint64_t,
                               void* self) {
      static_cast<Call*>(self)->response_.body += text_of(*part);
      return AWS_OP_SUCCESS;
    };
  }
  // The TLS library waits 10 to 30 s after it has refused a certificate, and would refuse it again.
  options.telemetry_callback = [](aws_s3_meta_request* whole, aws_s3_request_metrics* attempt,
                                  void* self) {
    if (aws_s3_request_metrics_get_error_code(attempt) != AWS_IO_TLS_ERROR_NEGOTIATION_FAILURE)
      return;
    static_cast<Call*>(self)->response_.error = AWS_IO_TLS_ERROR_NEGOTIATION_FAILURE;
    aws_s3_meta_request_cancel(whole);
  };
  options.finish_callback = [](aws_s3_meta_request*, const aws_s3_meta_request_result* result,
                               void* self) {
    Call& call = *static_cast<Call*>(self);
    if (result->error_code != AWS_ERROR_S3_CANCELED || call.response_.error == 0)
      call.response_.error = result->error_code;
    call.response_.received = call.target_.len;
    call.response_.status = result->response_status;
    call.response_.headers.merge(fields_of(result->error_response_headers));
    if (result->error_response_body != nullptr)
      call.response_.body = text_of(aws_byte_cursor_from_buf(result->error_response_body));
    call.signal(call.ended_);
  };
  options.shutdown_callback = [](void* self) {
    static_cast<Call*>(self)->signal(static_cast<Call*>(self)->released_);
  };
  request_ = owning(aws_s3_client_make_meta_request(client.client_, &options),
                    aws_s3_meta_request_release, "make a request")
                 .release();
}

Call::~Call() {
  aws_s3_meta_request_cancel(request_);
  aws_s3_meta_request_release(request_);
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return released_; });
}

void Call::signal(bool& flag) {
  const std::scoped_lock lock(mutex_);
  flag = true;
  changed_.notify_all();
}

void Call::wait_for(const bool& flag) {
  while (true) {
    WhileWaiting::call();
    std::unique_lock lock(mutex_);
    if (changed_.wait_for(lock, kPollInterval, [&] { return flag || ended_; })) return;
    lock.unlock();
    check_interrupt();
  }
}

const Response& Call::wait() {
  wait_for(ended_);
  return response_;
}

bool Call::write(Bytes bytes, bool is_last) {
  const auto wake = [](void* self) {
    static_cast<Call*>(self)->signal(static_cast<Call*>(self)->writable_);
  };
  while (true) {
    const aws_s3_meta_request_poll_write_result result = aws_s3_meta_request_poll_write(
        request_, aws_byte_cursor_from_array(bytes.data(), bytes.size()), is_last, wake, this);
    if (result.is_pending) {
      wait_for(writable_);
      const std::scoped_lock lock(mutex_);
      if (!std::exchange(writable_, false)) return false;
      continue;
    }
    bytes = bytes.subspan(result.bytes_processed);
    if (result.error_code != 0 || bytes.empty()) return result.error_code == 0;
  }
}

std::string escape_path(std::string_view key) {
  const aws_byte_cursor raw = cursor(key);
  return appended([&](aws_byte_buf* out) { aws_byte_buf_append_encoding_uri_path(out, &raw); });
}

std::vector<Fields> parse_xml(std::string_view text, const std::vector<std::string_view>& records) {
  XmlWalk walk{records};
  const aws_xml_parser_options options{.doc = cursor(text),
                                       .on_root_encountered =
                                           [](aws_xml_node* root, void* data) {
                                             return aws_xml_node_traverse(root, visit_xml_child,
                                                                          data);
                                           },
                                       .user_data = &walk};
  if (text.empty() || aws_xml_parse(allocator(), &options) != AWS_OP_SUCCESS) return {};
  return std::move(walk.found);
}

}  // namespace shardkit::io::s3
