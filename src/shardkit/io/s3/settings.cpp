#include "shardkit/io/s3/settings.h"

#include <aws/common/string.h>
#include <aws/sdkutils/aws_profile.h>

#include <charconv>
#include <cstdlib>
#include <initializer_list>
#include <memory>

#include "shardkit/base/fail.h"

namespace shardkit::io::s3 {
namespace {

using AwsString = std::unique_ptr<aws_string, decltype(&aws_string_destroy)>;

AwsString aws_string_of(const std::string& text) {
  return {aws_string_new_from_c_str(aws_default_allocator(), text.c_str()), aws_string_destroy};
}

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

std::string first_of(std::initializer_list<std::string> choices) {
  for (const std::string& choice : choices) {
    if (!choice.empty()) return choice;
  }
  return "";
}

/// One of the two files in ~/.aws, which need not exist.
class ProfileFile {
 public:
  explicit ProfileFile(aws_profile_source_type kind) {
    aws_allocator* allocator = aws_default_allocator();
    const auto locate =
        kind == AWS_PST_CONFIG ? aws_get_config_file_path : aws_get_credentials_file_path;
    const AwsString path(locate(allocator, nullptr), aws_string_destroy);
    if (path) sections_.reset(aws_profile_collection_new_from_file(allocator, path.get(), kind));
  }

  [[nodiscard]] const aws_profile* find(aws_profile_section_type type,
                                        const std::string& name) const {
    if (!sections_) return nullptr;
    return aws_profile_collection_get_section(sections_.get(), type, aws_string_of(name).get());
  }

 private:
  std::unique_ptr<aws_profile_collection, decltype(&aws_profile_collection_release)> sections_{
      nullptr, aws_profile_collection_release};
};

/// `inner` names a setting that is indented under `name`.
std::string setting(const aws_profile* section, const std::string& name,
                    const std::string& inner = "") {
  const aws_profile_property* property =
      section == nullptr ? nullptr : aws_profile_get_property(section, aws_string_of(name).get());
  if (property == nullptr) return "";
  const aws_string* value =
      inner.empty() ? aws_profile_property_get_value(property)
                    : aws_profile_property_get_sub_property(property, aws_string_of(inner).get());
  return value == nullptr ? "" : aws_string_c_str(value);
}

bool is_true(const std::string& text) {
  return aws_string_eq_c_str_ignore_case(aws_string_of(text).get(), "true");
}

}  // namespace

Settings read_settings() {
  const ProfileFile config(AWS_PST_CONFIG);
  const ProfileFile credentials(AWS_PST_CREDENTIALS);
  const std::string name = first_of({variable("AWS_PROFILE"), "default"});
  const aws_profile* profile = config.find(AWS_PROFILE_SECTION_TYPE_PROFILE, name);
  const aws_profile* keys = credentials.find(AWS_PROFILE_SECTION_TYPE_PROFILE, name);
  if (name != "default" && profile == nullptr && keys == nullptr)
    fail_inconclusive("AWS_PROFILE is ", quote(name), ", but there is no such profile");
  const auto choose = [&](const char* variable_name, const char* setting_name) {
    return first_of(
        {variable(variable_name), setting(keys, setting_name), setting(profile, setting_name)});
  };

  Settings settings{
      .region =
          first_of({variable("AWS_REGION"), choose("AWS_DEFAULT_REGION", "region"), "us-east-1"}),
      .ca_bundle = choose("AWS_CA_BUNDLE", "ca_bundle"),
      .fips = is_true(choose("AWS_USE_FIPS_ENDPOINT", "use_fips_endpoint")),
      .dual_stack = is_true(choose("AWS_USE_DUALSTACK_ENDPOINT", "use_dualstack_endpoint"))};
  if (!is_true(choose("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS", "ignore_configured_endpoint_urls"))) {
    const aws_profile* services =
        config.find(AWS_PROFILE_SECTION_TYPE_SERVICES, setting(profile, "services"));
    settings.endpoint = first_of({variable("AWS_ENDPOINT_URL_S3"), variable("AWS_ENDPOINT_URL"),
                                  setting(services, "s3", "endpoint_url"),
                                  choose("AWS_ENDPOINT_URL", "endpoint_url")});
  }
  if (settings.endpoint.find('@') != std::string::npos)
    fail_inconclusive("the endpoint's URL must hold no credentials; set AWS_ACCESS_KEY_ID instead");
  const std::string style = setting(profile, "s3", "addressing_style");
  settings.path_style = style == "path" || (!settings.endpoint.empty() && style != "virtual");

  // More than the usual three, since a checkpoint is worth half a minute's patience.
  const std::string attempts = first_of({choose("AWS_MAX_ATTEMPTS", "max_attempts"), "10"});
  std::from_chars(attempts.data(), attempts.data() + attempts.size(), settings.attempts);
  if (settings.attempts == 0)
    fail_inconclusive("AWS_MAX_ATTEMPTS is ", quote(attempts), "; expected 1 or more");
  return settings;
}

}  // namespace shardkit::io::s3
