# Each library comes from the system if it is there, and otherwise from a pinned release.
include(FetchContent)

# shardkit_fetch(NAME GITHUB_REPOSITORY TAG [option...]) sets NAME_SOURCE_DIR.
macro(shardkit_fetch name repository tag)
  message(STATUS "${name} is not installed; fetching ${tag}")
  FetchContent_Declare(${name}
    GIT_REPOSITORY https://github.com/${repository}.git GIT_TAG ${tag} GIT_SHALLOW ON ${ARGN})
  FetchContent_MakeAvailable(${name})
  # Or its own files would be installed with ours, into a wheel too.
  if(EXISTS ${${name}_SOURCE_DIR}/CMakeLists.txt)
    set_property(DIRECTORY ${${name}_SOURCE_DIR} PROPERTY EXCLUDE_FROM_ALL ON)
  endif()
endmacro()

# Lets the variables set below override the fetched projects' options.
set(CMAKE_POLICY_DEFAULT_CMP0077 NEW)

find_package(Threads REQUIRED)

find_package(nlohmann_json 3.10 QUIET)
if(NOT nlohmann_json_FOUND)
  set(JSON_SystemInclude ON)
  shardkit_fetch(nlohmann_json nlohmann/json v3.11.3)
endif()

find_package(CLI11 2.1 QUIET)
if(NOT CLI11_FOUND)
  shardkit_fetch(cli11 CLIUtils/CLI11 v2.4.2)
endif()

find_path(XXHASH_INCLUDE_DIR xxhash.h)
add_library(xxhash_headers INTERFACE)
if(XXHASH_INCLUDE_DIR)
  target_include_directories(xxhash_headers SYSTEM INTERFACE ${XXHASH_INCLUDE_DIR})
else()
  shardkit_fetch(xxhash Cyan4973/xxHash v0.8.3)
  target_include_directories(xxhash_headers SYSTEM INTERFACE ${xxhash_SOURCE_DIR})
endif()

find_path(UTFCPP_INCLUDE_DIR utf8/checked.h PATH_SUFFIXES utf8cpp)
add_library(utfcpp_headers INTERFACE)
if(UTFCPP_INCLUDE_DIR)
  target_include_directories(utfcpp_headers SYSTEM INTERFACE ${UTFCPP_INCLUDE_DIR})
else()
  shardkit_fetch(utfcpp nemtrif/utfcpp v4.0.6)
  target_include_directories(utfcpp_headers SYSTEM INTERFACE ${utfcpp_SOURCE_DIR}/source)
endif()

# For base64 and hexadecimal.
find_package(absl CONFIG QUIET)
if(NOT absl_FOUND)
  set(ABSL_PROPAGATE_CXX_STD ON)
  set(ABSL_USE_SYSTEM_INCLUDES ON)
  shardkit_fetch(absl abseil/abseil-cpp 20240722.0)
endif()

# For its CRC-32, which uses the processor's carry-less multiplication. Releases before 1.15 have
# no CMake package.
find_path(LIBDEFLATE_INCLUDE_DIR libdeflate.h)
find_library(LIBDEFLATE_LIBRARY deflate)
add_library(deflate_library INTERFACE)
if(LIBDEFLATE_INCLUDE_DIR AND LIBDEFLATE_LIBRARY)
  target_include_directories(deflate_library SYSTEM INTERFACE ${LIBDEFLATE_INCLUDE_DIR})
  target_link_libraries(deflate_library INTERFACE ${LIBDEFLATE_LIBRARY})
else()
  set(LIBDEFLATE_BUILD_SHARED_LIB OFF)
  set(LIBDEFLATE_BUILD_GZIP OFF)
  shardkit_fetch(libdeflate ebiggers/libdeflate v1.23)
  target_link_libraries(deflate_library INTERFACE libdeflate_static)
endif()

# Optional, and never fetched here. scripts/setup.sh builds it into build/s3, which is watched so that
# a tree that was configured before that finds it.
if(SHARDKIT_S3)
  file(GLOB own_s3_client CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/build/s3/lib/libaws-c-s3.a)
  if(own_s3_client)
    list(PREPEND CMAKE_PREFIX_PATH ${PROJECT_SOURCE_DIR}/build/s3)
  endif()
  enable_language(C)
  find_package(aws-c-s3 CONFIG QUIET)
  if(aws-c-s3_FOUND)
    include(CheckCSourceCompiles)
    set(CMAKE_REQUIRED_LIBRARIES AWS::aws-c-s3)
    check_c_source_compiles("#include <aws/s3/s3_client.h>
      #include <aws/s3/s3_endpoint_resolver.h>
      int main() {
        struct aws_s3_meta_request_options options = {.recv_buffer = 0};
        return !aws_s3_endpoint_resolver_new(0);
      }" SHARDKIT_S3_CLIENT_SERVES)
    unset(CMAKE_REQUIRED_LIBRARIES)
  endif()
endif()

if(SHARDKIT_TESTS)
  find_package(GTest CONFIG QUIET)
  if(NOT TARGET GTest::gmock_main)
    set(INSTALL_GTEST OFF)
    shardkit_fetch(googletest google/googletest v1.15.2)
  endif()
endif()
