#pragma once

#include <chrono>
#include <optional>
#include <span>
#include <string>

#include "shardkit/io/file_system.h"

namespace shardkit::io {

/// Both are numeric.
struct Endpoint {
  std::string address;
  std::string port;
};

/// A TCP socket. Failures throw an InconclusiveError with the system's reason.
class Socket {
 public:
  /// On a free port.
  static Socket listen(const std::string& address);
  /// `patience` bounds this call, and how long a later one may go without progress.
  static Socket connect(const Endpoint& endpoint, std::chrono::milliseconds patience);

  Socket(Socket&& other) noexcept;
  Socket& operator=(Socket&& other) noexcept;
  ~Socket();

  [[nodiscard]] int descriptor() const { return descriptor_; }
  [[nodiscard]] std::string port() const;

  /// A connection that is waiting, if there is one.
  [[nodiscard]] std::optional<Socket> accept(std::chrono::milliseconds patience) const;

  void send(std::span<const Bytes> buffers) const;
  void send(Bytes buffer) const { send({&buffer, 1}); }
  void receive(MutableBytes buffer) const;
  /// Ends the calls that other threads are making.
  void shut_down() const;

 private:
  Socket(int descriptor, std::chrono::milliseconds patience);

  int descriptor_;
};

}  // namespace shardkit::io
