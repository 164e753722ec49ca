# Loaded by RSpec through SPEC_OPTS. Streams each example's result to the collector, beside the project's formatters.
module Shipfold
  class ResultStream
    REPORTS_DIRECTORY = File.expand_path("../reports", __dir__)

    def initialize
      name = "rspec-#{Process.pid}-#{Random.urandom(4).unpack1("H*")}.jsonl"
      path = File.join(REPORTS_DIRECTORY, "streams", name)
      File.mkfifo(path)
      File.write(File.join(REPORTS_DIRECTORY, "control"), "#{name}\n")
      @pipe = File.open(path, "wb")
      @pipe.sync = true
      File.unlink(path)
      @result_count = 0
      @pipe.puts('"start"')
    end

    def write_result(*fields)
      @result_count += 1
      @pipe.puts("[#{fields.map { |field| encode_string(field) }.join(",")}]")
    end

    def close
      @pipe.puts(@result_count)
      @pipe.close
    end

    private

    # Loading the json gem here would activate a version that can conflict with the project's bundle.
    def encode_string(text)
      valid_text = text.to_s.dup.force_encoding("UTF-8").scrub
      %("#{valid_text.gsub(/["\\\x00-\x1f]/) { |character| format("\\u%04x", character.ord) }}")
    end
  end

  module RSpecReporter
    # A pending example is an expected failure.
    OUTCOMES = { example_passed: "passed", example_failed: "failed", example_pending: "skipped" }.freeze
    STREAM = ENV["SHIPFOLD_NESTED"] ? nil : ResultStream.new
    CONFIGURATION = RSpec.configuration

    def notify(event, notification)
      if is_outermost_reporter?
        write_example(notification.example, OUTCOMES[event]) if OUTCOMES.key?(event)
        STREAM.close if event == :close
      end
      super
    end

    def notify_non_example_exception(exception, description)
      if is_outermost_reporter?
        STREAM.write_result(description[%r{while loading (?:\./)?(.+?)\.(?: - .*)?$}, 1] || description.lines.first.strip, "failed", "")
      end
      super
    end

    private

    # A test can run examples under a configuration of its own.
    def is_outermost_reporter?
      @configuration.equal?(CONFIGURATION)
    end

    def write_example(example, outcome)
      titles = example.example_group.parent_groups.reverse.map(&:description) << example.description
      # A generated description can contain an object's address, which differs between runs.
      name = titles.join(" > ").scrub.gsub(/:0x\h{8,}/, "")
      path = File.expand_path(example.metadata[:rerun_file_path], ROOT_DIRECTORY)
      STREAM.write_result("#{path}::#{name}", outcome, example.execution_result.pending_message)
    end
  end

  ROOT_DIRECTORY = Dir.pwd
  RSpec::Core::Reporter.prepend(RSpecReporter) if RSpecReporter::STREAM
  ENV["SHIPFOLD_NESTED"] = "1"
end
